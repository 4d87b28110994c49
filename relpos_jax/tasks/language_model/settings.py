"""The sections that a language model adds to a config."""

from typing import Any

import jax
from flax import traverse_util
from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax import pretrained
from relpos_jax.data import splits
from relpos_jax.data.vocabulary import KINDS
from relpos_jax.errors import InputError, checks
from relpos_jax.tasks.language_model import wikitext

NAMED = ("ptb", wikitext.NAME)
_LEAST = {
    "data.vocab_size": 3,
    "data.rows": 1,
    "data.segment_length": 1,
    "data.memory_length": 0,
    "evaluation.rows": 1,
}

SECTIONS: dict[str, dict[str, Any]] = {
    "data": {
        **splits.FIELDS,
        "vocab_size": 8000,
        "vocab_kind": "bpe",
        "rows": 16,
        "segment_length": 64,
        "memory_length": 64,
    },
    "evaluation": {"contexts": (1, 2, 4, 8), "rows": 8},
    "pretrained": pretrained.default_options(),
}


def defaults() -> ConfigDict:
    """Returns `relpos_jax.config.defaults()` with the sections that language modelling adds.

    Fields:
        data.corpus: `files` for your own, or `ptb` or `wikitext2_excerpt`.
        data.train, data.valid, data.test: Text files. With `data.train` alone, its last tenth is
            held out, half for validation and half for the test, cut at white space.
        data.encoding: Of the files that have no byte-order mark.
        data.vocab_size: The most classes, special ones included.
        data.vocab_kind: `bpe`, `unigram` or `char`, by sentencepiece; or `word`, which splits at
            white space and adds only `<unk>` and `<eos>`.
        data.rows: Rows in a step, over all devices.
        data.segment_length: The new tokens of a row in each step.
        data.memory_length: The earlier tokens that each layer remembers. 0 trains without a memory.
        evaluation.contexts: The multiples of the training context to score at.
        evaluation.rows: The validation and test texts are cut into this many parts, which are
            scored side by side. Each starts with an empty memory, so 1 gives one unbroken stream.
    """
    return configs.for_task("language_model", SECTIONS)


def check(config: ConfigDict) -> None:
    """Raises `InputError` for a setting that no text could be used with."""
    for name, least in _LEAST.items():
        checks.integer(name, config[name], least)
    checks.choice("data.corpus", config.data.corpus, ["files", *NAMED])
    checks.choice("data.vocab_kind", config.data.vocab_kind, KINDS)
    if not config.evaluation.contexts:
        raise InputError("evaluation.contexts is empty. Give multiples such as 1,2,4.")
    for factor in config.evaluation.contexts:
        checks.integer("An entry of evaluation.contexts", factor, 1)
    if config.pretrained.model:
        idle, reason = ["data.vocab_kind", "data.vocab_size"], "an imported model has its tokenizer"
    else:
        idle = [f"pretrained.{name}" for name in pretrained.default_options()]
        reason = "pretrained.model is not set"
    usual = configs.flatten(SECTIONS)
    for name in idle:
        if config[name] != usual[name]:
            raise InputError(
                f"{name} is {config[name]!r}, but {reason}. Leave it at {usual[name]!r}."
            )


def check_files(data: ConfigDict) -> None:
    """Raises for files that a new run cannot have, though a finished one may be scored on them."""
    splits.refuse_files(data, NAMED)
    if bool(data.valid) != bool(data.test):
        raise InputError(
            "Set both --config.data.valid and --config.data.test, or neither to hold out the end "
            "of data.train."
        )


def check_original(config: ConfigDict, tuning: pretrained.Tuning) -> None:
    """Raises unless this task has something to train in the prepared model."""
    if (kind := tuning.for_training(None).kind) != "causal":
        raise InputError(
            f"{config.pretrained.model} is not a causal model: its kind is {kind}. Use one such as "
            "GPT-2 or Llama here, or the classification task."
        )
    names = traverse_util.flatten_dict(jax.eval_shape(tuning.init, jax.random.key(0)), sep="/")
    if not any(map(tuning.rate, names)):
        raise InputError(
            f"pretrained.train is new, but position.scheme={config.position.scheme} has no "
            "parameters. Set pretrained.train=all, or add a scheme that has tables."
        )
