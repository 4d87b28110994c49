"""Sentence pairs from two aligned files, or from one table."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from typing import Any

from etils import epath

from relpos_jax.data import header, table, text
from relpos_jax.data.sides import Sides
from relpos_jax.errors import InputError
from relpos_jax.storage import paths

logger = logging.getLogger(__name__)

_ENDINGS = ("", ".csv", ".jsonl", ".json", ".txt")
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 2000


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Aligned sentences, and where each side came from, for messages."""

    sources: list[str]
    targets: list[str]
    source_name: str
    target_name: str
    lines: Sequence[int] = range(1, 2**62)
    """The line of the file that each pair is on."""
    normalised_lines: frozenset[int] = frozenset()
    """Those whose target differs from the file's, which a score against them must own up to."""

    @classmethod
    def normalised(cls, sources: list[str], targets: list[str], *place: Any) -> "Pairs":
        """Takes the sentences as they are in the file, and then the other fields."""
        pairs = cls(list(map(text.normalise, sources)), list(map(text.normalise, targets)), *place)
        forms = zip(pairs.lines, targets, pairs.targets, strict=False)
        changed = frozenset(line for line, given, in_nfc in forms if given != in_nfc)
        return dataclasses.replace(pairs, normalised_lines=changed)

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys([self.source_name, self.target_name]))

    def select(self, indices: Sequence[int]) -> "Pairs":
        lines = [self.lines[i] for i in indices]
        return dataclasses.replace(
            self,
            sources=[self.sources[i] for i in indices],
            targets=[self.targets[i] for i in indices],
            lines=lines,
            normalised_lines=self.normalised_lines.intersection(lines),
        )


def read_pairs(
    prefix: str,
    source: str,
    target: str,
    encoding: str = "utf-8",
    columns: Sequence[str] = ("", ""),
) -> Pairs:
    """Reads `prefix.source` and `prefix.target`, or else a table; each may end in `.gz`.

    `prefix` is the table's name, with or without its ending. `columns` names the table's sides.
    """
    names = [f"{prefix}.{source}", f"{prefix}.{target}"]
    source_path, target_path = (None, None) if table.suffix(prefix) == ".tsv" else map(_find, names)
    if source_path and target_path:
        return read_aligned(source_path, target_path, encoding)
    if source_path or target_path:
        raise InputError(
            f"{names[bool(source_path)]} does not exist, with or without .gz, though "
            f"{source_path or target_path} does. Check data.source and data.target."
        )
    if table.suffix(prefix) in (f".{source.lower()}", f".{target.lower()}"):
        raise InputError(f"{prefix} names one side of a corpus. Leave its ending out.")
    tsv = _find(f"{prefix}.tsv")
    found = [tsv] if tsv else [path for x in _ENDINGS if (path := _find(prefix + x))]
    if len(found) > 1 and found[0] != epath.Path(prefix).expanduser():
        raise InputError(f"{prefix} could be {found[0]} or {found[1]}. Give the whole name.")
    if not found:
        raise InputError(
            f"{prefix if table.suffix(prefix) else names[0]} does not exist, with or without .gz. "
            f"Give a CSV, TSV or JSON Lines file, or a prefix: {prefix!r} stands for {names[0]} "
            f"and {names[1]}."
        )
    rows = table.read(found[0], encoding, keep_doubtful_quotes=True)
    return _from_table(rows, Sides(source, target, columns))


def read_aligned(source: epath.Path, target: epath.Path, encoding: str = "utf-8") -> Pairs:
    """Reads two files in which equal line numbers are translations of each other."""
    sources, targets = (
        text.read_lines(p, encoding, keep_blank_end=True, nfc=False) for p in (source, target)
    )
    counts = text.count_filled(sources), text.count_filled(targets)
    if counts[0] != counts[1]:
        message = (
            f"{source} has {counts[0]} lines but {target} has {counts[1]}. "
            "Each line of one must translate the same line of the other."
        )
        if len(sources) != len(targets):
            raise InputError(message)
        # Blank last lines that even the files out are likelier empty sides than an editor's extras.
        logger.warning("%s The blank lines that end the shorter are taken as empty sides.", message)
    end = max(counts)
    return _of_files(sources[:end], targets[:end], str(source), str(target), range(1, end + 1))


def hold_out(pairs: Pairs, splits: Sequence[str], seed: int) -> dict[str, Pairs]:
    """Divides pairs into "train" and those of "valid" and "test" that `splits` names.

    A hash picks whole sources, so no other translation of one stays in training, and neither the
    order of the rows nor the other split has a say.
    """

    def rank(source: str) -> bytes:
        return hashlib.sha256(" ".join([str(seed), *source.casefold().split()]).encode()).digest()

    ranks = list(map(rank, pairs.sources))
    ordered = sorted(set(ranks))
    if len(ordered) < 3:
        raise InputError(
            f"{pairs.name} has too few pairs to hold some out. Set data.valid and data.test."
        )
    size = min(max(int(_HELD_OUT_SHARE * len(ordered)), 1), _MOST_HELD_OUT)
    parts = {"valid": ordered[:size], "test": ordered[size : 2 * size]}
    owners = {key: split for split in splits for key in parts[split]}
    return {
        split: pairs.select([i for i, key in enumerate(ranks) if owners.get(key, "train") == split])
        for split in ("train", *splits)
    }


def _from_table(found: table.Table, sides: Sides) -> Pairs:
    columns = sides.find(found)
    # Naming the sides so is how a user says that a first row which resembles a header is a pair.
    is_vouched = [header.folded(columns.head[i]) for i in columns.wanted] == ["source", "target"]
    sources, targets = [], []
    lines: list[int] = []
    for index, pair in header.below(found, columns):
        if pair and found.separator and (lines or not is_vouched) and sides.names_languages(pair):
            raise InputError(
                f"{found.show(index)} is a header among the pairs. Check that the columns below "
                "it are in the same order as those above, and delete this line."
            )
        source, target = pair or ("", "")
        sources.append(source)
        targets.append(target)
        lines.append(found.lines[index])
    return _of_files(sources, targets, found.name, found.name, lines)


def _of_files(
    sources: list[str], targets: list[str], source_name: str, target_name: str, lines: Sequence[int]
) -> Pairs:
    """Empties the sides that stand for a missing value."""
    for side, name in [(sources, source_name), (targets, target_name)]:
        if gaps := [i for i, x in enumerate(side) if table.is_gap(x)]:
            logger.warning(
                "%s, line %d: %r is a missing value, so this side is empty. Such sides: %d.",
                *(name, lines[gaps[0]], side[gaps[0]], len(gaps)),
            )
        for index in gaps:
            side[index] = ""
    return Pairs.normalised(sources, targets, source_name, target_name, lines)


def _find(name: str) -> epath.Path | None:
    candidates = (epath.Path(name + ending).expanduser() for ending in ("", ".gz"))
    return next((path for path in candidates if paths.exists(path) and not path.is_dir()), None)
