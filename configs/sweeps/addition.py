"""Addition of 1,000 digits after training on at most 10, with five seeds.

Digits of equal significance share a position, which is knowledge of the task that we supply.
"""

from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax.config import load

SEEDS = (0, 1, 2, 3, 4)


def get_config() -> ConfigDict:
    return load("addition")


def sweep(add: Callable[..., None]) -> None:
    add({}, name="coupled, shaw, scaled")
