"""Addition of 1,000 digits after training on at most 10, with ten seeds.

Digits of equal significance share a position, which is knowledge of the task that we supply.
"""

from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax.config import load

SEEDS = (20, 21, 22, 23, 24, 25, 26, 27, 28, 29)  # None had a part in choosing the settings.


def get_config() -> ConfigDict:
    return load("addition")


def sweep(add: Callable[..., None]) -> None:
    add({}, name="coupled, shaw, crowding")
