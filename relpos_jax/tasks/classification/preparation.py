"""From a config to labelled examples, and from those to token ids."""

import hashlib
import logging
from collections.abc import Sequence

from ml_collections import ConfigDict

from relpos_jax import pretrained
from relpos_jax.data import glue, layouts, splits
from relpos_jax.data.glue import Example
from relpos_jax.data.ragged import Ragged
from relpos_jax.errors import InputError
from relpos_jax.pretrained import passes
from relpos_jax.tasks.classification import settings
from relpos_jax.tasks.sources import Source

logger = logging.getLogger(__name__)

_MOST_HELD_OUT = 500


def read(data: ConfigDict) -> tuple[dict[str, list[Example]], dict[str, Source]]:
    """Returns each split, and under "file" all of the training file, with what it holds out."""
    files = splits.locate(data, dict.fromkeys(glue.COLUMNS, glue.FILES))
    if not (name := files["train"]):
        raise InputError("Set --config.data.train to a TSV, CSV or JSON Lines file.")
    columns = {split: settings.columns(data, split) for split in files}
    if len(set(map(len, columns.values()))) > 1:
        raise InputError(
            f"An example of {data.corpus} has {len(columns['train']) - 1} texts. Give as many with "
            "data.text_column and data.pair_column."
        )
    found = {x: glue.read(file, columns[x], data.encoding) for x, file in files.items() if file}
    whole = found["train"]
    held = {split: _held_out(whole, name, split) for split, file in files.items() if not file}
    texts = {example.texts for examples in held.values() for example in examples}
    found |= held | {"train": [example for example in whole if example.texts not in texts]}
    sources = {}
    for split, file in files.items():
        content = map(_content, whole if split == "train" else found[split])
        inputs = ("\t".join(example.texts) for example in found[split])
        sources[split] = Source.of(file or name, content, inputs, is_held_out=not file)
    return found | {"file": whole}, sources


def _held_out(examples: list[Example], name: str, split: str) -> list[Example]:
    """Picks whole texts by hash, so that neither the seed nor the other split has a say."""
    texts = sorted({example.texts for example in examples}, key=lambda text: _digest(repr(text)))
    size = min(len(texts) // 10, _MOST_HELD_OUT)
    held = set(texts[:size] if split == "valid" else texts[size : 2 * size])
    if not held:
        raise InputError(f"{name} has too few examples to hold out a tenth. Set data.{split}.")
    logger.info("%d texts of %s are held out as the %s data.", len(held), name, split)
    return [example for example in examples if example.texts in held]


def encode(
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


def sha256(examples: Sequence[Example]) -> str:
    return _digest("\n".join(map(_content, examples)))


def _content(example: Example) -> str:
    return "\t".join([*example.texts, example.label])


def _digest(content: str) -> str:
    return hashlib.sha256(content.encode()).hexdigest()
