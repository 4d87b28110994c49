"""What the model wrote for each example, as a run's folder stores it."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from relpos_jax.storage import atomic, versioned

_REBUILD = "To rebuild it, delete the run's results.json and train again."


class Output(NamedTuple):
    """`prompt` ends with the separator, and `target` with the end mark."""

    length: int
    correct: bool
    prompt: str
    target: str
    output: str


def write(folder: epath.Path, split: str, outputs: Sequence[Output], with_positions: bool) -> None:
    """One example a line, for grep."""
    rows = ",\n".join(json.dumps(output._asdict(), ensure_ascii=False) for output in outputs)
    head = f'"format_version": {versioned.VERSION}, "with_positions": {json.dumps(with_positions)}'
    atomic.write(_path(folder, split), f'{{{head}, "outputs": [\n{rows}\n]}}\n'.encode())


def read(folder: epath.Path, split: str) -> list[Output]:
    return versioned.read(
        _path(folder, split), lambda x: [Output(**r) for r in x["outputs"]], _REBUILD
    )


def had_positions(folder: epath.Path) -> bool:
    """Says whether the problem gave its tokens their positions."""
    return versioned.read(_path(folder, "seen"), lambda x: x["with_positions"], _REBUILD)


def _path(folder: epath.Path, split: str) -> epath.Path:
    return folder / f"{split}.outputs.json"
