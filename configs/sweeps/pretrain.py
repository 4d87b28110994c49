"""Which scheme reads a novel best, at its training length and at four times that?"""

from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax import config as configs

SEEDS = (0, 1, 2)


def get_config() -> ConfigDict:
    return configs.load("pretrain")


def sweep(add: Callable[..., None]) -> None:
    for scheme in ("rope", "shaw", "alibi", "none"):
        add({"position.scheme": scheme}, name=scheme)
