"""What the model wrote for each example, as a run's folder stores it."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from relpos_jax.storage import atomic, versioned


class Output(NamedTuple):
    """`prompt` ends with the separator, and `target` with the end mark."""

    length: int
    correct: bool
    prompt: str
    target: str
    output: str


def write(folder: epath.Path, split: str, outputs: Sequence[Output]) -> None:
    """One example a line, for grep."""
    rows = ",\n".join(json.dumps(output._asdict(), ensure_ascii=False) for output in outputs)
    atomic.write(
        _path(folder, split),
        f'{{"format_version": {versioned.VERSION}, "outputs": [\n{rows}\n]}}\n'.encode(),
    )


def read(folder: epath.Path, split: str) -> list[Output]:
    remedy = "To rebuild it, delete the run's results.json and train again."
    return versioned.read(
        _path(folder, split), lambda x: [Output(**r) for r in x["outputs"]], remedy
    )


def _path(folder: epath.Path, split: str) -> epath.Path:
    return folder / f"{split}.outputs.json"
