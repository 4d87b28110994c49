"""The record of what a run was made from, and the one place that compares two of them."""

import ast
import functools
import hashlib
import inspect
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from relpos_jax.errors import InputError
from relpos_jax.schemes.table import SOURCES

logger = logging.getLogger(__name__)

KEY = "made_from"
"""The entry of config.json and of results.json."""

Fingerprint = dict[str, Any]
"""The `"file"` that something was read from, and the `"sha256"` of its content; None if unknown."""

MadeFrom = dict[str, Fingerprint]
"""By part: those of `_TITLES`, "task" for the user's task, and "scheme NAME" for each of theirs."""

FIXED = ("train", "valid", "init_from", "pretrained")
"""The parts that shape or choose the weights, and so may not change within a run."""

_TITLES = {
    "train": "training data",
    "valid": "validation data",
    "test": "test data",
    "init_from": "starting weights",
    "pretrained": "pretrained weights",
    "package": "package's source",
}
_PACKAGE = Path(__file__).parents[1]


def fingerprint(lines: Iterable[str], name: str) -> Fingerprint:
    """Hashes the text as it was read, so saving a file in another way changes nothing."""
    digest = hashlib.sha256()
    for line in lines:
        digest.update(f"{line}\n".encode())
    # Results get published, and where one machine keeps its data sets is no part of them.
    if root := os.environ.get("RELPOS_DATA_DIR", "").rstrip("/"):
        files = (file.replace(f"{root}/", "$RELPOS_DATA_DIR/", 1) for file in name.split(", "))
        name = ", ".join(files) if name.startswith(f"{root}/") else name
    return {"file": name, "sha256": digest.hexdigest()}


@functools.cache
def package() -> Fingerprint:
    """Hashes the package's source, which is the same in a checkout and once installed."""
    files = (file.relative_to(_PACKAGE) for file in sorted(_PACKAGE.rglob("[!.]*.py")))
    own = [file for file in files if file.parts[0] not in ("configs", "experiments")]
    texts = (f"{file.as_posix()}\n{(_PACKAGE / file).read_text('utf-8')}" for file in own)
    return fingerprint(texts, _PACKAGE.name)


def of_code(kind: type) -> Fingerprint | None:
    """Hashes the file of a user's class, with those beside it that it imports, less comments."""
    if kind.__module__.partition(".")[0] == _PACKAGE.name:
        return None
    is_of_a_config = kind.__module__ == "<run_path>"
    module = None if is_of_a_config else inspect.getmodule(kind)
    name = getattr(module, "__file__", None) or SOURCES.get(kind, {}).get("file")
    if not (name and os.path.isfile(name)):  # It was typed at a prompt.
        return {"file": kind.__name__, "sha256": None}
    found = {(file := Path(name)): ""}
    dotted = module.__spec__.name if module and module.__spec__ else kind.__module__  # python -m
    root = file.parents[dotted.count(".") + (file.stem == "__init__")]
    while unread := [path for path, text in found.items() if not text]:
        tree = ast.parse(unread[0].read_bytes())
        found = dict.fromkeys(_imported(tree, unread[0], root), "") | found
        found[unread[0]] = f"{ast.unparse(tree)}\n"
    return fingerprint(sorted(found.values()), file.relative_to(root).as_posix())


def _imported(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
    """Yields the files under `root` that a module imports, but for installed libraries."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            start, names = root, [x.name for x in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else root
            names = [node.module or "", *(f"{node.module or ''}.{x.name}" for x in node.names)]
        else:
            continue
        for path in (start.joinpath(*name.split(".")) for name in names):
            top = root / (path.relative_to(root).parts or ("",))[0]
            is_library = root.name.endswith("-packages") and top not in file.parents
            if top != _PACKAGE and not is_library:
                yield from filter(Path.is_file, [path.with_suffix(".py"), path / "__init__.py"])


def differing(old: MadeFrom, new: MadeFrom) -> list[str]:
    """Returns the parts that both know, but with other contents."""
    hashes = {part: (old[part]["sha256"], new[part]["sha256"]) for part in new if part in old}
    return [part for part, (then, now) in hashes.items() if then and now and then != now]


def unknown(made_from: MadeFrom) -> list[str]:
    """Returns the parts in which a change would not show."""
    return [part for part, found in made_from.items() if not found["sha256"]]


def carried_on(old: MadeFrom, new: MadeFrom, folder: os.PathLike[str]) -> MadeFrom:
    """Returns the record of a model that is used again. Code may be mended, but it then says so."""
    changed = differing(old, new)
    if refused := [part for part in changed if part in FIXED]:
        raise InputError(
            f"Since the run in {folder} began, {describe(refused, new)} has changed. Restore it, "
            "or use another --workdir. There, train.init_from can start from this run's model."
        )
    # What the earlier steps had stays unknown, whatever there is now.
    merged = new | old | {part: new[part] for part in ("test", *changed) if part in new}
    for part in changed:
        logger.warning("warning: since this run began, %s has changed.", describe([part], new))
        if part != "test":
            earlier = [*old[part].get("earlier", []), old[part]["sha256"]]
            merged[part] = {**new[part], "earlier": earlier}
    # But data is held from now on to what it is.
    return merged | {part: new[part] for part in unknown(old) if part in new and part in FIXED}


def mixed(made_from: MadeFrom) -> list[str]:
    """Returns the parts of which one run has used several versions."""
    return [part for part, found in made_from.items() if found.get("earlier")]


def title(part: str) -> str:
    return _TITLES.get(part, f"code of the {part}")


def describe(parts: Iterable[str], made_from: MadeFrom) -> str:
    return " and ".join(f"the {title(part)} ({made_from[part]['file']})" for part in parts)
