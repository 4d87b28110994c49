"""What the model wrote for each example, as a run's folder stores it, and its scores."""

import collections
import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from relpos_jax.storage import atomic, versioned
from relpos_jax.tasks.algorithmic.examples import ANSWER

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
    atomic.write(
        folder / f"{split}.outputs.json", f'{{{head}, "outputs": [\n{rows}\n]}}\n'.encode()
    )


def read(folder: epath.Path, split: str) -> list[Output]:
    path = folder / f"{split}.outputs.json"
    return versioned.read(path, lambda stored: [Output(**x) for x in stored["outputs"]], _REBUILD)


def had_positions(folder: epath.Path) -> bool:
    """Says whether the problem gave its tokens their positions."""
    return versioned.read(folder / "seen.outputs.json", lambda x: x["with_positions"], _REBUILD)


def accuracy(outputs: Sequence[Output]) -> float:
    return sum(output.correct for output in outputs) / len(outputs)


def of_commonest(outputs: Sequence[Output]) -> float:
    """Returns the share of the examples that have the commonest answer."""
    answers = collections.Counter(x.target.rpartition(ANSWER)[2] for x in outputs)
    return max(answers.values()) / len(outputs)


def accuracy_by_length(outputs: Sequence[Output]) -> dict[str, float]:
    """Takes them in order of length."""
    groups = itertools.groupby(outputs, lambda output: output.length)
    return {str(length): accuracy(list(group)) for length, group in groups}
