"""Addition without the sums that are heavy with nines, and then without crowding too."""

from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax.config import load

SEEDS = (10, 11, 12, 13, 14, 15, 16, 17, 18, 19)


def get_config() -> ConfigDict:
    return load("addition", {"data.extra_train": "coupled_unequal"})


def sweep(add: Callable[..., None]) -> None:
    add({}, name="coupled, shaw, crowding")
    add({"position.scheme": "shaw"}, name="no crowding")
