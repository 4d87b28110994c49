"""Which of Shaw's two tables matters? On Multi30k English-German (test2016).

The published scores are those of Table 3 in Shaw et al. 2018: a base model of 6 + 6 layers of
width 512, trained on 4.5 million WMT14 English-German pairs and scored on newstest2013.
Ours has 2 + 2 layers of width 128 and Multi30k's 29,000 short pairs, so compare the differences
between rows and not their level.
"""

from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax.config import load

SEEDS = (0, 1, 2)


def get_config() -> ConfigDict:
    return load("multi30k_short")


def sweep(add: Callable[..., None]) -> None:
    add({}, name="both", published=25.8)
    add({"position.shaw.values": False}, name="keys", published=25.8)
    add({"position.shaw.keys": False}, name="values", published=25.3)
    add({"position.scheme": "none"}, name="neither", published=12.5)
