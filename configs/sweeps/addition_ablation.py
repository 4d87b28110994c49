"""What do the coupled positions, Shaw attention and the scaled queries each give to addition?

All variants read the same text. The learned table starts each training sum at a random position, so
its rows are trained as far as sums of 20 digits need them. It has its own rate and initializer,
without which it did not learn the training lengths.
"""

from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax.config import load

SEEDS = (0, 1, 2)

LEARNED_TABLE = {
    "position.scheme": "learned+shape+log_scale",
    "position.shape.max_offset": 10,
    "position.learned.max_length": 1100,
    "position.learned.initializer": "unit",
    "optimizer.learning_rate": 3e-3,
}


def get_config() -> ConfigDict:
    return load("addition", {"data.extra_tests": "", "data.test_lengths": (20, 100, 300)})


def sweep(add: Callable[..., None]) -> None:
    add({}, name="coupled, shaw, scaled")
    add({"position.scheme": "shaw"}, name="no scaling")
    add(LEARNED_TABLE, name="learned table")
    add({"data.use_positions": False}, name="no coupling")
