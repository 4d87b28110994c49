"""Count the increments since the last reset, among idle steps: up to 24, then 192."""

from ml_collections import ConfigDict

from relpos_jax.config import load

LARGE = {"data.train_length": 256, "data.valid_length": 512, "data.test_lengths": (2048,)}
LARGE |= {"data.train_examples": 320_000}


def get_config() -> ConfigDict:
    config = load("arena/flip_flop")
    config.data.update(problem="counting", train_length=24, valid_length=64, test_lengths=(192,))
    config.train.steps, config.data.train_examples = 800, 25_600
    return config
