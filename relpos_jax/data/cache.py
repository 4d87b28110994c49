"""Files that are built once in the user's cache, step by step, and then shared by all runs."""

import contextlib
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tqdm
from etils import epath

from relpos_jax.storage import atomic, paths

logger = logging.getLogger(__name__)

Output = Iterable[tuple[int, Mapping[str, bytes]]]
"""How many bytes of text have been dealt with, and what to append to each file for them."""

_MAKERS = (
    *("data/cache", "data/corpus", "data/documents", "data/jsonl", "data/text"),
    *("data/vocabulary", "data/words", "pretrained/tokenizer", "pretrained/vocabularies"),
    *("runs/examples", "tasks/language_model/named", "tasks/language_model/preparation"),
)
"""After an edit to one of these modules, the same key might give other files."""
_PROGRESS, _SAVE_EVERY_SECONDS = "progress.json", 5


def built(
    title: str, key: Any, step: Callable[[int], Output], steps: int = 1, total: int | None = None
) -> Path:
    """Returns the folder with the output of all `steps`, which must depend on `key` alone.

    An interrupted build goes on after the last step that it saved. Other processes wait for it.
    """
    source = [(Path(__file__).parents[1] / f"{name}.py").read_text("utf-8") for name in _MAKERS]
    name = hashlib.sha256(json.dumps([source, key]).encode()).hexdigest()[:32]
    folder = Path(paths.cache(), "corpora", name)
    if _progress(folder)[0] == steps:
        return folder
    logger.info("%s, once for all runs.", title)
    bar = tqdm.tqdm(None, title, total, False, unit="B", unit_scale=True, disable=None)
    with bar, paths.in_cache("corpora", name):
        folder.mkdir(exist_ok=True)
        _build(folder, step, steps, bar)
    return folder


def mapped(path: Path, dtype: Any) -> np.ndarray:
    """Returns a file as an array, of which only what is used is read."""
    if not (path.exists() and path.stat().st_size):
        return np.zeros(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))


def _progress(folder: Path) -> tuple[int, int, dict[str, int]]:
    """Returns the steps and bytes done, and each file's size by then; nothing if one is damaged."""
    with contextlib.suppress(OSError, ValueError):
        steps, done, sizes = json.loads((folder / _PROGRESS).read_bytes())
        if all((folder / name).stat().st_size >= size for name, size in sizes.items()):
            return steps, done, sizes
    return 0, 0, {}


def _build(folder: Path, step: Callable[[int], Output], steps: int, bar: tqdm.tqdm) -> None:
    first, done, sizes = progress = _progress(folder)
    files: dict[str, BinaryIO] = {}

    def save() -> None:
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
        atomic.write(epath.Path(folder / _PROGRESS), json.dumps(progress).encode())

    def opened(name: str) -> BinaryIO:
        if name not in files:
            files[name] = stack.enter_context(open(folder / name, "ab"))  # noqa: SIM115
            files[name].truncate(files[name].seek(sizes.get(name, 0)))
        return files[name]

    with contextlib.ExitStack() as stack:
        for name in sizes:
            opened(name)
        bar.update(done)
        saved = time.monotonic()
        try:
            for index in range(first, steps):
                for size, contents in step(index):
                    for name, content in contents.items():
                        opened(name).write(content)
                    done += size
                    bar.update(size)
                progress = index + 1, done, {name: file.tell() for name, file in files.items()}
                if time.monotonic() - saved > _SAVE_EVERY_SECONDS:
                    save()
                    saved = time.monotonic()
        finally:
            save()
