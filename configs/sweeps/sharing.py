"""Should heads or layers share Shaw's tables? On Multi30k English-German (test2016)."""

from collections.abc import Callable

from ml_collections import ConfigDict

from relpos_jax.config import load

SEEDS = (0, 1, 2)


def get_config() -> ConfigDict:
    return load("multi30k_short")


def sweep(add: Callable[..., None]) -> None:
    for name, per_head, share_layers in [
        ("a table per layer", False, False),
        ("per layer and head", True, False),
        ("per head", True, True),
        ("one per stack", False, True),
    ]:
        options = {"per_head": per_head, "share_layers": share_layers}
        add({f"position.shaw.{option}": value for option, value in options.items()}, name=name)
