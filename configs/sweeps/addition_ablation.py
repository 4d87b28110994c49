"""What does crowding give to addition? The first variant's runs are those of `sweeps/addition`."""

from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax.config import load

SEEDS = (10, 11, 12)


def get_config() -> ConfigDict:
    return load("addition")


def sweep(add: Callable[..., None]) -> None:
    add({}, name="coupled, shaw, crowding")
    add({"position.scheme": "shaw"}, name="no crowding")
