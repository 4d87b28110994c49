"""The sentences behind a run's scores, one a line, as sacreBLEU's own command takes them."""

from collections.abc import Sequence

from etils import epath

from relpos_jax.errors import InputError
from relpos_jax.storage import atomic, paths

KINDS = ("sources", "references", "hypotheses")


def write(folder: epath.Path, split: str, *texts: Sequence[str]) -> None:
    """Takes the lines of each of `KINDS`."""
    for kind, lines in zip(KINDS, texts, strict=True):
        atomic.write(folder / f"{split}.{kind}.txt", "".join(f"{x}\n" for x in lines).encode())


def are_kept(folder: epath.Path, split: str) -> bool:
    """False for a run of which only the scores were kept."""
    return any((folder / f"{split}.{kind}.txt").exists() for kind in KINDS)


def read(folder: epath.Path, split: str, kind: str) -> list[str]:
    """Returns the lines of one of `KINDS`, if there is one for each source."""
    lines = _lines(folder / f"{split}.{kind}.txt")
    if not lines or len(lines) != len(_lines(folder / f"{split}.sources.txt")):
        raise InputError(
            f"{folder / split}.{kind}.txt is missing or damaged: it needs a line for each of "
            f"{split}.sources.txt. To rebuild them, delete the run's results.json and train again, "
            "or for the outputs of `relpos evaluate`, run that again."
        )
    return lines


def _lines(path: epath.Path) -> list[str]:
    with paths.reading(path):
        # Bytes, because reading text would split a line at a stray CR.
        return path.read_bytes().decode(errors="replace").split("\n")[:-1] if path.exists() else []
