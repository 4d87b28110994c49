"""Give the values of six keys, which lie among other symbols: up to 16, then 192."""

from ml_collections import ConfigDict

from relpos_jax.config import load

LARGE = {"data.train_length": 256, "data.valid_length": 512, "data.test_lengths": (2048,)}
LARGE |= {"data.train_examples": 320_000}


def get_config() -> ConfigDict:
    config = load("arena/flip_flop")
    config.data.update(problem="recall", train_length=16, valid_length=64, test_lengths=(192,))
    return config
