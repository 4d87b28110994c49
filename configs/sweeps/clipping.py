"""How far should Shaw attention see? The clip k, on Multi30k English-German (test2016).

The published scores are those of Table 2 in Shaw et al. 2018: a base model of 6 + 6 layers of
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
    for clip, published in {16: 25.8, 0: 12.5, 1: 25.5, 2: 25.8, 4: 25.9, 64: 25.9}.items():
        add({"position.shaw.clip": clip}, name=f"k = {clip}", published=published)
