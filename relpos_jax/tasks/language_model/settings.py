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
from relpos_jax.tasks.language_model.named import CORPORA

_LEAST = {
    "data.vocab_size": 3,
    "data.rows": 1,
    "data.segment_length": 1,
    "data.memory_length": 0,
    "data.held_out_bytes": 0,
    "evaluation.rows": 1,
    "evaluation.stretch_length": 0,
    "evaluation.valid_stretch_length": 0,
    "evaluation.stretches": 1,
}

SECTIONS: dict[str, dict[str, Any]] = {
    "data": {
        **splits.FIELDS,
        "text_column": "text",
        "by_line": False,
        "held_out_bytes": 500_000,
        "tokenizer": "",
        "vocab_size": 8000,
        "vocab_kind": "bpe",
        "rows": 16,
        "segment_length": 64,
        "memory_length": 64,
        "attend_across": True,
    },
    "evaluation": {
        "contexts": (1, 2, 4, 8),
        "rows": 8,
        "stretch_length": 0,
        "valid_stretch_length": 0,
        "stretches": 64,
    },
    "pretrained": pretrained.default_options(),
}


def defaults() -> ConfigDict:
    """Returns `relpos_jax.config.defaults()` with the sections that language modelling adds.

    Fields:
        data.corpus: `files` for your own, or `books`, `jsb`, `ptb` or `wikitext2_excerpt`.
            `books_excerpt` is `books` with only the middle 400 lines of each held-out novel.
        data.train, data.valid, data.test: Each a file, a folder or a glob, of text, JSON Lines,
            Parquet or `.npy`. It may begin with `hf://datasets/` or `gs://`. With `data.train`
            alone, the other two are held out of it.
        data.encoding: Of the files that have no byte-order mark.
        data.text_column: The field of a row that holds a document's text, or its token ids. If
            empty, a file is read as plain text whatever its name.
        data.by_line: Reads a split as one running text, in order, with the end token after each
            line and no white space around it. `ptb` and `wikitext2_excerpt` always are.
        data.held_out_bytes: The most text in each part that is held out. 0 leaves it at 5%.
        data.tokenizer: A published tokenizer's name or folder, in place of the vocabulary that
            the next two fields would learn.
        data.vocab_size: The most classes, special ones included.
        data.vocab_kind: `bpe`, `unigram` or `char`; or `word`, which splits at white space, and
            adds only `<unk>`, and `<eos>` for the end of each line.
        data.rows: Rows in a step, over all devices.
        data.segment_length: The new tokens of a row in each step.
        data.memory_length: The earlier tokens that each layer remembers. 0 trains without a memory.
        data.attend_across: False keeps attention within each document. cuDNN cannot do that.
        evaluation.contexts: The multiples of the training context to score at.
        evaluation.rows: The validation and test texts are cut into this many parts, which are
            scored side by side. Each starts with an empty memory, so 1 gives one unbroken stream.
        evaluation.stretch_length: The loss by position is measured over this many tokens of single
            documents. 0 leaves it out.
        evaluation.valid_stretch_length: Another length for the validation data, so that a sweep can
            choose settings at a milder one than the test's. 0 is the same.
        evaluation.stretches: The most stretches that it is measured on, spread over the documents.
    """
    return configs.for_task("language_model", SECTIONS)


def check(config: ConfigDict) -> None:
    """Raises `InputError` for a setting that no text could be used with."""
    for name, least in _LEAST.items():
        checks.integer(name, config[name], least)
    checks.choice("data.corpus", config.data.corpus, ["files", *CORPORA])
    checks.choice("data.vocab_kind", config.data.vocab_kind, KINDS)
    if not config.evaluation.contexts:
        raise InputError("evaluation.contexts is empty. Give multiples such as 1,2,4.")
    for factor in config.evaluation.contexts:
        checks.integer("An entry of evaluation.contexts", factor, 1)
    if config.pretrained.model:
        idle = ["data.tokenizer", "data.vocab_kind", "data.vocab_size"]
        reason = "an imported model has its tokenizer"
    else:
        idle = [f"pretrained.{name}" for name in pretrained.default_options()]
        reason = "pretrained.model is not set"
    usual = configs.flatten(SECTIONS)
    for name in idle:
        if config[name] != usual[name]:
            raise InputError(
                f"{name} is {config[name]!r}, but {reason}. Leave it at {usual[name]!r}."
            )


def stretch_length(config: ConfigDict, split: str) -> int:
    """Returns that of "valid" or "test", which is 0 if the split has no stretches."""
    options = config.evaluation
    return (split == "valid" and options.valid_stretch_length) or options.stretch_length


def check_files(data: ConfigDict) -> None:
    """Raises for files that a new run cannot have, though a finished one may be scored on them."""
    splits.refuse_files(data, CORPORA)
    if bool(data.valid) != bool(data.test):
        raise InputError(
            "Set both --config.data.valid and --config.data.test, or neither to hold out parts "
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
