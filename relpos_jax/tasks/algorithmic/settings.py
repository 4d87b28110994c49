"""The `data` and `evaluation` sections of an algorithmic task's config."""

from typing import Any

from ml_collections import ConfigDict

from relpos_jax import config as configs
from relpos_jax.errors import InputError, checks
from relpos_jax.tasks.algorithmic import problems
from relpos_jax.tasks.algorithmic.examples import PARTS

SECTIONS: dict[str, dict[str, Any]] = {
    "data": {
        "problem": "copy",
        "scratchpad": "",
        "min_length": 1,
        "train_length": 20,
        "valid_length": 0,
        "test_length": 40,
        "test_lengths": (),
        "extra_train": "",
        "extra_tests": "",
        "use_positions": True,
        "train_examples": 100_000,
        "valid_examples": 1000,
        "test_examples": 1000,
        "seed": 0,
        "vocab_size": 0,
        "rows": 64,
        "buckets": 1,
    },
    "evaluation": {"rows": 100, "stop_at_error": False},
}


def defaults() -> ConfigDict:
    """Returns `relpos_jax.config.defaults()` with the sections that algorithmic tasks add.

    Fields:
        data.problem: A problem's name, or `package.module:function` for your own.
        data.scratchpad: The letters of the parts of each step to write, from `icovr`. Empty for no
            scratchpad.
        data.min_length, data.train_length: The shortest and the longest examples of training and
            validation. These are the seen lengths.
        data.valid_length: An unseen length for further validation examples, by which a sweep may
            choose settings. It must be under the test's lengths, or their longest if they are a
            range. No checkpoint is chosen by it. 0 is none.
        data.test_length: The unseen lengths go from `train_length` + 1 up to this.
        data.test_lengths: Chosen unseen lengths, such as `100,1000`, in place of that range. Set
            `data.test_length` to 0 with it.
        data.extra_train: Further problems to train on, separated by commas. Each adds
            `data.train_examples` examples. Validation leaves them out.
        data.extra_tests: Further problems, separated by commas, each scored apart at the unseen
            lengths.
        data.use_positions: False counts the tokens 0, 1, 2, ... even if the problem gives
            positions.
        data.train_examples, data.valid_examples: Spread evenly over the seen lengths.
        data.test_examples: At seen lengths, and as many at unseen ones. With `data.test_lengths`,
            as many at each of those.
        data.seed: Of the examples. `seed` sets their order and the weights, so seeds share a test
            set.
        data.vocab_size: Fills the vocabulary up with unused classes. 0 adds none.
        data.rows: Examples in a step, over all devices.
        data.buckets: Batch widths. More pad less, but each is compiled, and a batch then mixes
            fewer lengths.
        evaluation.rows: Examples that are scored at a time.
        evaluation.stop_at_error: Ends each output at its first wrong token, which gives the same
            score sooner. Not for scratchpads.
    """
    return configs.for_task("algorithmic", SECTIONS)


def check(config: ConfigDict) -> None:
    """Raises `InputError` for a setting that no problem could be used with."""
    data = config.data
    for name in ("data.min_length", "data.rows", "data.buckets", "evaluation.rows"):
        checks.integer(name, config[name], 1)
    for name in ("data.seed", "data.vocab_size"):
        checks.integer(name, config[name], 0)
    checks.integer("data.train_length", data.train_length, data.min_length)
    _check_unseen_lengths(data)
    # Every length needs an example.
    seen, unseen = data.train_length - data.min_length + 1, data.test_length - data.train_length
    checks.integer("data.train_examples", data.train_examples, seen)
    checks.integer("data.valid_examples", data.valid_examples, seen)
    checks.integer("data.test_examples", data.test_examples, max(seen, unseen))
    if data.scratchpad != "".join(letter for letter in PARTS if letter in data.scratchpad):
        raise InputError(
            f"data.scratchpad is {data.scratchpad!r}; give some of the letters {''.join(PARTS)} "
            "in that order, or an empty string for no scratchpad."
        )
    if data.scratchpad and config.evaluation.stop_at_error:
        raise InputError(
            "evaluation.stop_at_error is set, but a scratchpad with an error may still end in the "
            "right answer. Set it to False, or leave data.scratchpad empty."
        )
    tested = [data.problem, *problems.extra_tests(data).values()]
    if len(set(tested)) < len(tested):
        raise InputError(
            f"data.extra_tests is {data.extra_tests!r}; name each problem once, and leave out "
            f"data.problem, {data.problem}, which is scored anyway."
        )


def _check_unseen_lengths(data: ConfigDict) -> None:
    if not data.test_lengths:
        checks.integer("data.test_length", data.test_length, data.train_length + 1)
    elif data.test_length:
        raise InputError(
            f"data.test_length is {data.test_length} and data.test_lengths is {data.test_lengths}, "
            "but only one can say which lengths to test. Set the first to 0, or the second to ()."
        )
    for length in data.test_lengths:
        checks.integer("A length in data.test_lengths", length, data.train_length + 1)
    if list(data.test_lengths) != sorted(set(data.test_lengths)):
        raise InputError(f"data.test_lengths is {data.test_lengths}; give each once, in order.")
    tested = min(data.test_lengths, default=data.test_length)
    if data.valid_length and not data.train_length < data.valid_length < tested:
        raise InputError(
            f"data.valid_length is {data.valid_length}; give one above data.train_length, "
            f"{data.train_length}, and under the test's {tested}, or 0 for none."
        )
    if data.valid_length and data.problem == "scan":
        raise InputError("SCAN's long commands are all in the test. Set data.valid_length to 0.")
