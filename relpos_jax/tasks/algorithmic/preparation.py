"""From a problem's examples to token ids and batches."""

import dataclasses
import functools
import hashlib
import logging
import numbers
import re

from ml_collections import FrozenConfigDict

from relpos_jax.data import layouts
from relpos_jax.data.ragged import Ragged
from relpos_jax.data.words import Words
from relpos_jax.errors import InputError
from relpos_jax.runs.examples import hashes
from relpos_jax.tasks.algorithmic import examples, problems
from relpos_jax.tasks.algorithmic.examples import PositionedExample
from relpos_jax.tasks.sources import Source

logger = logging.getLogger(__name__)

VOCABULARY_FILE = "vocabulary.json"
# Every token is in the vocabulary, so id 0 is free to be the padding.
_RESERVED = ("<unk>", *examples.MARKS)
PAD, SEPARATOR, ANSWER, END = range(len(_RESERVED))
_SCRATCHPAD = re.compile(f"{examples.SEPARATOR}.*{examples.ANSWER}")


@dataclasses.dataclass(frozen=True)
class Split:
    """Whole sequences as text and as ids, and the length that the problem gives each."""

    lines: list[str]
    ids: Ragged
    lengths: list[int]
    positions: Ragged | None = None
    """One for each id, if the problem gives them. The end mark's is 0, and predicts nothing."""

    @property
    def fields(self) -> dict[str, Ragged]:
        return {"ids": self.ids} | ({} if self.positions is None else {"positions": self.positions})

    @property
    def positions_needed(self) -> int:
        """How many a scheme must have, to read these sequences."""
        if self.positions is None:
            return int(self.ids.lengths.max()) - 1
        return int(self.positions.values.max()) + 1

    def at(self, length: int) -> "Split":
        """The examples of one length."""
        chosen = [index for index, size in enumerate(self.lengths) if size == length]
        fields = {name: Ragged.of(x[i] for i in chosen) for name, x in self.fields.items()}
        return Split([self.lines[i] for i in chosen], lengths=[length] * len(chosen), **fields)

    def buckets(self, rows: int, count: int) -> list[layouts.Bucket]:
        """At most `count` widths with the least padding, and `rows` rows whatever the width."""
        return [
            layouts.Bucket(layouts.Shape(rows, bucket.shape.widths), bucket.members)
            for bucket in layouts.by_length(self.fields, tokens=1, count=count)
        ]


@dataclasses.dataclass(frozen=True)
class Prepared:
    words: Words
    splits: dict[str, Split]

    @property
    def has_positions(self) -> bool:
        return self.splits["train"].positions is not None

    def test_sha256(self) -> str:
        """Leaves the scratchpad and the positions out, so that runs without them compare too."""
        digest = hashlib.sha256()
        for name, split in self.splits.items():
            if name not in problems.NOT_TESTS:
                bare = [_SCRATCHPAD.sub(examples.SEPARATOR, line) for line in split.lines]
                digest.update(repr(bare).encode())
        return digest.hexdigest()

    def sources(self, problem: str, scratchpad: str) -> dict[str, Source]:
        """The record of the training data covers all that a resumed run must find unchanged."""
        content = []
        for split in self.splits.values():
            content += split.lines
            content += [] if split.positions is None else [repr(split.positions.values.tolist())]
        name = " with the scratchpad ".join(filter(None, [problem, scratchpad]))
        tested = hashes(self.splits["seen"].lines + self.splits["unseen"].lines)
        train = Source.of(name, content, self.splits["train"].lines)
        test = Source({"file": problem, "sha256": self.test_sha256()}, tested)
        if not self.has_positions:
            train = train.reading(self.splits["train"].positions_needed)
            test = test.reading(self.splits["unseen"].positions_needed)
        return {"train": train, "test": test}


# A sweep checks its variants in turn, and those of a group share their data.
@functools.lru_cache(1)
def generate(data: FrozenConfigDict, given: tuple[str, ...]) -> Prepared:
    """`given` is the vocabulary of a trained model, or else empty."""
    named = problems.splits(data)
    lines: dict[str, list[str]] = {name: [] for name in named}
    lengths: dict[str, list[int]] = {name: [] for name in named}
    positions: dict[str, list[list[int]]] = {name: [] for name in named}
    for name, problem in named.items():
        for length, example in problems.draw(data, name):
            line = examples.spell(example, data.scratchpad)
            if sum(map(line.count, _RESERVED)) != (3 if data.scratchpad else 2):
                raise InputError(
                    f"{problem} made the example {line!r}, but {', '.join(_RESERVED)} are "
                    "reserved. Use other tokens in prompts, answers and steps."
                )
            lines[name].append(line)
            lengths[name].append(length)
            if data.use_positions and isinstance(example, PositionedExample):
                positions[name].append(_positions(problem, example, line))
        if len(positions[name]) != (len(lines[name]) if positions["train"] else 0):
            mixed = [data.problem, data.extra_train, problem]
            raise InputError(
                f"Of the examples of {' and '.join(dict.fromkeys(filter(None, mixed)))}, some "
                "give positions and some do not. Return a PositionedExample for all or for none, "
                "or set data.use_positions to False."
            )

    tokens = {name: {t for line in texts for t in line.split()} for name, texts in lines.items()}
    every = set[str]().union(*tokens.values())
    if untrained := sorted(every - tokens["train"]):
        logger.warning(
            "No training example of %s has %d of the tokens that are scored, such as %s.",
            *(data.problem, len(untrained), untrained[0]),
        )
    if given and (unknown := sorted(every.difference(given))):
        raise InputError(
            f"These examples of {data.problem} have {len(unknown)} tokens that the trained model's "
            f"vocabulary lacks, such as {unknown[0]}. Use a problem and lengths with its tokens."
        )
    words = Words(given or [*_RESERVED, *sorted(every.difference(_RESERVED))])
    if 0 < data.vocab_size < len(words):
        raise InputError(
            f"data.vocab_size is {data.vocab_size}, but {data.problem} has {len(words)} tokens. "
            "Raise it, or set it to 0 for just enough."
        )
    splits = {
        name: Split(
            texts,
            Ragged.of(words.encode(line.split()) for line in texts),
            lengths[name],
            Ragged.of(positions[name]) if positions[name] else None,
        )
        for name, texts in lines.items()
    }
    return Prepared(words, splits)


def _positions(problem: str, example: PositionedExample, line: str) -> list[int]:
    """Returns a position for each token of `line`."""
    given, needed = example.positions, line.count(" ")
    if not hasattr(given, "__len__") or len(given) != needed:
        raise InputError(
            f"{problem} gave {line!r} the positions {given!r}. Give a list of {needed}: one for "
            f"each token but {examples.END}."
        )
    are_integers = all(issubclass(kind, numbers.Integral) for kind in set(map(type, given)))
    if not are_integers or min(given) < 0 or max(given) >= 2**31:
        raise InputError(
            f"{problem} gave {line!r} the positions {given!r}. Give integers from 0 to 2**31 - 1."
        )
    return [*given, 0]
