"""Which code a run was made with."""

import contextlib
import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = "relpos-jax jax jaxlib flax optax orbax-checkpoint numpy grain sentencepiece sacrebleu"


def describe() -> dict[str, Any]:
    """Returns the `versions` of Python and the packages, and the `commit`."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"versions": versions, "commit": _commit()}


def label(described: dict[str, Any]) -> str:
    """Names, for people, the code in a result of `describe`."""
    versions = described["versions"]
    ours = described["commit"] or versions.get("relpos-jax", "of unknown version")
    return f"relpos_jax {ours} on JAX {versions['jax']}"


def _commit() -> str | None:
    """Returns the commit of this code: a checkout's, or the one that pip installed from."""
    root = Path(__file__).parents[2]
    try:
        if (root / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            said = subprocess.check_output(command, cwd=root, stderr=subprocess.DEVNULL, text=True)
            return said.strip()
        origin = metadata.distribution("relpos-jax").read_text("direct_url.json")
        return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    except (OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        return None
