"""Eight position schemes with their default options, on Multi30k English-German (test2016)."""

from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax.config import load

SEEDS = (0, 1, 2)


def get_config() -> ConfigDict:
    return load("multi30k_short")


def sweep(add: Callable[..., None]) -> None:
    for scheme in ("sinusoidal", "none", "learned", "shaw", "t5", "xl", "alibi", "rope"):
        add({"position.scheme": scheme}, name=scheme)
