"""Absolute positions, relative ones, or both? On Multi30k (test2016).

The published scores are those of Table 1 in Shaw et al. 2018: a base model of 6 + 6 layers of
width 512, trained on WMT14 (4.5 million pairs for German, 36 million for French) and scored on
newstest2014. Ours has 2 + 2 layers of width 128 and Multi30k's 29,000 short pairs, so compare the
differences between rows and not their level.
"""

from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax.config import load

SEEDS = (0, 1, 2)


def get_config() -> ConfigDict:
    return load("multi30k_short")


def sweep(add: Callable[..., None]) -> None:
    published: dict[str, dict[str, float | None]] = {
        "de": {"sinusoidal": 26.5, "shaw": 26.8, "sinusoidal+shaw": None},
        "fr": {"sinusoidal": 38.2, "shaw": 38.7},
    }
    for target, scores in published.items():
        for scheme, score in scores.items():
            changes = {"data.target": target, "position.scheme": scheme}
            add(changes, name=scheme, group=f"en-{target}", published=score)
