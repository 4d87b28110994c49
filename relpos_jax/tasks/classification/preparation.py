"""From a config to checked, encoded examples, and the labels that stay with the run."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from relpos_jax import pretrained
from relpos_jax.data import batching, glue, layouts, splits
from relpos_jax.data.corpora import SPLITS
from relpos_jax.data.glue import Example
from relpos_jax.data.ragged import Ragged
from relpos_jax.data.words import Words
from relpos_jax.errors import InputError
from relpos_jax.pretrained import passes, shifting
from relpos_jax.tasks.classification import settings
from relpos_jax.tasks.sources import Source

logger = logging.getLogger(__name__)

LABELS_FILE = "labels.json"
_MOST_HELD_OUT = 500
_MOST_LABELS = 1000
_ROW = 64


@dataclasses.dataclass(frozen=True)
class Split:
    """Validation or test data, with each example's class."""

    examples: layouts.Examples
    buckets: list[layouts.Bucket]
    gold: np.ndarray


@dataclasses.dataclass(frozen=True)
class Prepared:
    """All that training and scoring read."""

    batches: batching.ShuffledBatches
    valid: Split
    test: Split
    facts: dict[str, int | float | str]
    sources: dict[str, Source]


def prepare(
    config: ConfigDict, folder: epath.Path, tuning: pretrained.Tuning, *, scoring: bool = False
) -> Prepared:
    """Reads and checks the examples. Writes into the folder only once all of them have passed."""
    data, shift = config.data, config.shift
    files = splits.locate(data, dict.fromkeys(glue.COLUMNS, glue.FILES), scoring=scoring)
    name, (train, valid, test) = files[0], _read(data, files)
    whole, learns = train, not (folder / LABELS_FILE).exists()
    labels = glue.labels(train) if learns else Words.load(folder / LABELS_FILE).words
    if not 2 <= len(labels) <= _MOST_LABELS:
        raise InputError(
            f"{name} has {len(labels)} distinct labels; give 2 to {_MOST_LABELS}. Is "
            "data.label_column right?"
        )
    valid, test = valid or _held_out(train, name, "valid"), test or _held_out(train, name, "test")
    held = {
        x.texts
        for file, split in zip(files[1:], (valid, test), strict=True)
        if not file
        for x in split
    }
    train = [example for example in train if example.texts not in held]
    in_training, in_evaluation = tuning.for_training(None), tuning.for_evaluation(None)

    def check_room(limit: int | None, by: int, read: Sequence[Example], ids: Ragged) -> None:
        longest = int(ids.lengths.argmax())
        shifting.check_room(limit, by, int(ids.lengths[longest]), read[longest].place)

    def pack(examples: layouts.Examples, width: int) -> list[layouts.Bucket]:
        return layouts.packed(examples, data.batch_tokens, max(width, _ROW), config.seed)

    examples = _encode(in_training, train, labels)
    kept = np.flatnonzero(examples["ids"].lengths <= data.max_length)
    if not len(kept):
        raise InputError(f"No example in {name} is within data.max_length={data.max_length}.")
    examples = {field: values.select(kept) for field, values in examples.items()}
    check_room(in_training.length_limit, shift.train, [train[i] for i in kept], examples["ids"])
    buckets = pack(examples, int(examples["ids"].lengths.max()))

    scored = [(split, _encode(in_evaluation, split, labels)) for split in (valid, test)]
    for (split, fields), by in zip(
        scored, (shift.train, max(shift.train, *shift.test)), strict=True
    ):
        check_room(in_evaluation.length_limit, by, split, fields["ids"])
    # With one width, validation and the test share a compilation.
    width = max(int(fields["ids"].lengths.max()) for _, fields in scored)
    valid_split, test_split = (
        Split(fields, pack(fields, width), np.array(glue.classes(split, labels)))
        for split, fields in scored
    )
    counts = {"train_examples": len(kept), "dropped_examples": len(train) - len(kept)}
    if scoring:  # With another data.test, the examples that training held out are back in `train`.
        counts = {}
    else:
        logger.info("%d training examples; %d more are too long", *counts.values())
    if learns:
        Words(labels).save(folder / LABELS_FILE)
    commonest = np.bincount(glue.classes(train, labels)).argmax()
    facts: dict[str, int | float | str] = {
        "examples": len(test),
        "valid_examples": len(valid),
        "baseline_accuracy": float(np.mean(test_split.gold == commonest)),
        "test_sha256": _digest("\n".join(map(_content, test))),
    }
    batches = batching.ShuffledBatches(examples, buckets, config.seed)
    sources = {"train": Source.of(name, map(_content, whole), map(_input, train))}
    for split, file, read in zip(SPLITS[1:], files[1:], (valid, test), strict=True):
        sources[split] = Source.of(file or name, map(_content, read), map(_input, read), not file)
    return Prepared(batches, valid_split, test_split, {**facts, **counts}, sources)


def _read(data: ConfigDict, files: Sequence[str]) -> list[list[Example]]:
    """Returns the examples of each split. Those of validation and test may be none."""
    if not files[0]:
        raise InputError("Set --config.data.train to a TSV, CSV or JSON Lines file.")
    columns = [settings.columns(data, split) for split in ("train", "valid", "test")]
    if len(set(map(len, columns))) > 1:
        raise InputError(
            f"An example of {data.corpus} has {len(columns[0]) - 1} texts. Give as many with "
            "data.text_column and data.pair_column."
        )
    read = zip(files, columns, strict=True)
    return [glue.read(file, names, data.encoding) if file else [] for file, names in read]


def _held_out(examples: list[Example], name: str, split: str) -> list[Example]:
    """Picks whole texts by hash, so that neither the seed nor the other split has a say."""
    texts = sorted({example.texts for example in examples}, key=lambda text: _digest(repr(text)))
    size = min(len(texts) // 10, _MOST_HELD_OUT)
    held = set(texts[:size] if split == "valid" else texts[size : 2 * size])
    if not held:
        raise InputError(f"{name} has too few examples to hold out a tenth. Set data.{split}.")
    logger.info("%d texts of %s are held out as the %s data.", len(held), name, split)
    return [example for example in examples if example.texts in held]


def _encode(
    model: pretrained.Model, examples: Sequence[Example], labels: Sequence[str]
) -> layouts.Examples:
    """`classes` is 1 + the class at the slot that the label is read from, and 0 elsewhere."""
    tokenizer = model.tokenizer
    sides = [list(side) for side in zip(*(example.texts for example in examples), strict=True)]
    if model.kind == "causal":
        start, end = ([] if id is None else [id] for id in (tokenizer.bos, tokenizer.eos))
        encoded = zip(*map(tokenizer.encode, sides), strict=True)
        ids = [start + [token for side in pair for token in side + end] for pair in encoded]
        fields = {}
    else:
        ids, type_ids = tokenizer.frame(*sides)
        fields = {"type_ids": Ragged.of(type_ids)}
    classes = []
    for row, gold in zip(ids, glue.classes(examples, labels), strict=True):
        classes.append([0] * len(row))
        # A decoder has seen the whole text only at its last slot.
        classes[-1][0 if model.kind == "masked" else -1] = 1 + gold
    inputs = passes.fields([passes.whole(model, row) for row in ids])
    return {**inputs, **fields, "classes": Ragged.of(classes)}


def _input(example: Example) -> str:
    return "\t".join(example.texts)


def _content(example: Example) -> str:
    return "\t".join([*example.texts, example.label])


def _digest(content: str) -> str:
    return hashlib.sha256(content.encode()).hexdigest()
