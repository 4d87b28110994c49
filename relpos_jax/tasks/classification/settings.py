"""The `data` and `shift` sections of a classification config."""

from typing import Any

from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax import pretrained
from relpos_jax.data import glue, splits
from relpos_jax.errors import InputError, checks
from relpos_jax.pretrained import shifting

_COLUMNS = {"text_column": "sentence", "pair_column": "", "label_column": "label"}

SECTIONS: dict[str, dict[str, Any]] = {
    "data": {**splits.FIELDS, **_COLUMNS, "max_length": 512, "batch_tokens": 512},
    "shift": {"train": 0, "test": (0, 100, 200, 300), "all_tokens": False},
    "pretrained": pretrained.default_options(),
}

SCORING_FIELDS = (
    *(f"data.{name}" for name in ("train", "valid", "test", "encoding", *_COLUMNS)),
    "shift.test",
)


def defaults() -> ConfigDict:
    """Returns `relpos_jax.config.defaults()` with this task's sections, and no added scheme.

    Fields:
        data.corpus: `files` for your own, or `cola`, `rte` or `mrpc`. GLUE hides its test labels,
            so its development set is the test.
        data.train, data.valid, data.test: Tables in TSV, CSV or JSON Lines. For each of the last
            two that is unset, and for GLUE's validation, a tenth of the training texts is held out:
            at most 500, and the same for every seed.
        data.encoding: Of the files that have no byte-order mark.
        data.text_column, data.pair_column, data.label_column: Names in the header, in any case. If
            there is no header, numbers from 1.
        data.max_length: Training examples with more tokens are dropped and counted. Others are
            never dropped.
        data.batch_tokens: Tokens in a step, over all devices. Examples are packed.
        shift.train: What is added to the positions in training and validation.
        shift.test: The shifts to test at, besides that one.
        shift.all_tokens: Whether the first token is shifted too.
    """
    config = configs.for_task("classification", SECTIONS)
    config.position.scheme = "none"
    return config


def check(config: ConfigDict) -> None:
    """Raises `InputError` for a setting that no data could be used with."""
    for name in ("data.max_length", "data.batch_tokens"):
        checks.integer(name, config[name], 1)
    shifting.check_shifts("shift.train", [config.shift.train])
    shifting.check_shifts("shift.test", config.shift.test)


def columns(data: ConfigDict, split: str) -> tuple[str, ...]:
    """Returns the columns of the texts, and then of the label."""
    if data.corpus in glue.COLUMNS and (split == "train" or not data[split]):
        changed = [name for name, usual in _COLUMNS.items() if data[name] != usual]
        if changed and not (data.valid or data.test):
            raise InputError(
                f"data.{changed[0]} is set, but the corpus {data.corpus} has its own columns. "
                "Set data.corpus=files to read your files."
            )
        return glue.COLUMNS[data.corpus]
    named = (data.text_column, *filter(None, [data.pair_column]), data.label_column)
    if len(set(named)) < len(named):
        raise InputError(f"The columns of the texts and the label are {named}; give distinct ones.")
    return named
