"""The `data` and `decode` sections of a translation config."""

import math
from typing import Any

from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax.data import splits
from relpos_jax.data.corpora import CORPORA
from relpos_jax.errors import InputError, checks

_LEAST = {
    "data.vocab_size": 5,
    "data.max_length": 2,
    "data.batch_tokens": 2,
    "data.buckets": 1,
    "data.pack_length": 0,
    "decode.beam_size": 1,
    "decode.alpha": 0,
    "decode.length_ratio": 0,
    "decode.length_extra": 1,
    "decode.width": 1,
    "decode.max_length": 2,
    "decode.batch_tokens": 1,
}

SECTIONS: dict[str, dict[str, Any]] = {
    "data": {
        **splits.FIELDS,
        "source": "",
        "target": "",
        "source_column": "",
        "target_column": "",
        "split_seed": 0,
        "vocab_size": 8000,
        "vocab_kind": "bpe",
        "max_length": 256,
        "batch_tokens": 4096,
        "buckets": 4,
        "pack_length": 0,
    },
    "decode": {
        "beam_size": 4,
        "alpha": 0.6,
        "length_ratio": 2.0,
        "length_extra": 10,
        "width": 64,
        "max_length": 1024,
        "batch_tokens": 2048,
        "bleu_tokenizer": "auto",
    },
}

SCORING_FIELDS = (
    *(f"data.{name}" for name in (*splits.FIELDS, "source", "target")),
    *("data.source_column", "data.target_column", "decode."),
)


def defaults() -> ConfigDict:
    """Returns `relpos_jax.config.defaults()` with the sections that translation adds.

    Fields:
        data.corpus: `files` for your own, or `multi30k`, `multi30k_tok`, `scan`, `scan_length`,
            `wmt14` or `wmt14_dev`.
        data.train, data.valid, data.test: Each a table, or the prefix of two aligned files. Without
            `data.valid` or `data.test`, that split is held out of the training data.
        data.encoding: Of the files that have no byte-order mark.
        data.source, data.target: The two languages. They are the suffixes of aligned files.
        data.source_column, data.target_column: A table's columns, by name or by number from 1, if
            its header does not name the languages.
        data.split_seed: Picks the held-out pairs. Runs that differ in `seed` share them.
        data.vocab_size: Pieces, with the 4 special ones. Too small a corpus gets fewer, with a
            warning.
        data.vocab_kind: `bpe`, `unigram`, `word` or `char`.
        data.max_length: A training pair is dropped, and counted, if a side has more pieces, with
            its end mark.
        data.batch_tokens: Padded tokens on the wider side of a step's batch, over all devices. Rows
            are rounded down to a multiple of 8 where at least 8 fit.
        data.buckets: The most batch shapes. Their boundaries minimise padding, and each costs a
            compilation.
        data.pack_length: If not 0, whole pairs are packed into rows of this length, in one shape.
        decode.beam_size: 1 is greedy search.
        decode.alpha: The exponent of the length penalty.
        decode.length_ratio, decode.length_extra: A translation has at most ratio * source length +
            extra pieces. Those that reach this unfinished are reported.
        decode.width: Sources are padded to this width, or to 4, 16, ... times it. Each width in use
            costs a compilation.
        decode.max_length: The longest sentence in or out. A longer input is an error that names its
            line. Learned positions lower it to their own length.
        decode.batch_tokens: Padded source tokens that are decoded at once.
        decode.bleu_tokenizer: `13a`, `none`, `intl`, `char`, `zh`, `ja-mecab` or `ko-mecab`. `auto`
            is a named corpus's own, and otherwise sacreBLEU's choice for `data.target`. Japanese
            and Korean then need `sacrebleu[ja]` or `sacrebleu[ko]`. A run warns if its references
            have too few spaces for the tokeniser.
    """
    return configs.for_task("translation", SECTIONS)


def check(config: ConfigDict) -> None:
    """Raises `InputError` for a setting that no corpus could be used with."""
    for name, least in _LEAST.items():
        if not least <= config[name] < math.inf:
            raise InputError(f"{name} is {config[name]}. Use a number from {least} up.")
    checks.choice("data.corpus", config.data.corpus, CORPORA)
