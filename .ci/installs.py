"""Installs the wheel as users do, without the pins, and runs smoke.py in each new environment."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
UV = Path(sys.executable).with_name("uv")
OLDEST = tuple(map(int, PROJECT["requires-python"].removeprefix(">=").split(".")))
_ASK = (
    "import ensurepip, sys; v = sys.version_info; assert v.releaselevel == 'final'; print(*v[:2])"
)


def pythons() -> dict[tuple[int, ...], Path]:
    """Returns the released Pythons that can make environments, on PATH or in pyenv, by version."""
    folders = [Path(folder) for folder in os.get_exec_path()]
    if shutil.which("pyenv"):
        root = subprocess.check_output(["pyenv", "root"], text=True).strip()
        folders += Path(root).glob("versions/*/bin")
    found = {}
    for path in [*(x for f in folders for x in f.glob("python3.[1-9][0-9]")), Path(sys.executable)]:
        # A shim of pyenv fails unless its version is the selected one.
        answer = subprocess.run([path, "-c", _ASK], capture_output=True, text=True)
        if answer.returncode == 0:
            found[tuple(map(int, answer.stdout.split()))] = path
    return found


def lower_bounds() -> list[str]:
    """Returns a requirement for the lowest version of each direct dependency."""
    return [
        f"{wanted.name}=={bound.version}"
        for wanted in map(Requirement, PROJECT["dependencies"])
        for bound in wanted.specifier
        if bound.operator == ">="
    ]


def attempt(
    python: Path, installer: str, requirements: list[str]
) -> subprocess.CompletedProcess[str]:
    """Returns how the first command to fail ended, or else how smoke.py did."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        environment |= {
            "JAX_PLATFORMS": "cpu",
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/xla",
            "NO_GCE_CHECK": "true",
        }
        own = f"{folder}/venv/bin/python"
        installs: dict[str, list[list[str | Path]]] = {
            "pip": [
                [python, "-m", "venv", "venv"],
                [own, "-m", "pip", "install", "--quiet", "--no-compile", *requirements],
            ],
            "uv": [
                [UV, "venv", "--quiet", "--python", python, "venv"],
                [UV, "pip", "install", "--quiet", "--python", own, *requirements],
            ],
        }
        commands: list[list[str | Path]] = [
            *installs[installer],
            [own, "-P", ROOT / ".ci/smoke.py"],
        ]
        for command in commands:
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True
            )
            if done.returncode:
                break
        return done


def main() -> None:
    found = pythons()
    if OLDEST not in found:
        sys.exit(f"Python {OLDEST[0]}.{OLDEST[1]} is needed, on PATH or in pyenv. Install it.")
    cases = [(OLDEST, "uv", "the lowest", lower_bounds()), (OLDEST, "pip", "pip's choice of", [])]
    if max(found) == OLDEST:
        print("No newer Python is on PATH or in pyenv, so only the oldest supported one is tried.")
    else:
        cases.append((max(found), "uv", "the newest", []))

    failed = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        started = {}
        for version, installer, kind, pins in cases:
            name = f"Python {version[0]}.{version[1]} with {kind} versions"
            started[name] = threads.submit(attempt, found[version], installer, [str(wheel), *pins])
        for name, future in started.items():
            done = future.result()
            print(f"{name}:\n{done.stdout}{done.stderr}", flush=True)
            if done.returncode:
                failed.append(name)
    if failed:
        sys.exit(
            f"The wheel fails on {', and on '.join(failed)}. Support those versions, or change the "
            "bounds in pyproject.toml."
        )


if __name__ == "__main__":
    main()
