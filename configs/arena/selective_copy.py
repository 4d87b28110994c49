"""Copy eight symbols, and leave out the blanks between them: up to 12, then 36."""

from ml_collections import ConfigDict

from relpos_jax.config import load

LARGE = {"data.train_length": 128, "data.valid_length": 192, "data.test_lengths": (384,)}
LARGE |= {"data.train_examples": 320_000}


def get_config() -> ConfigDict:
    config = load("arena/flip_flop")
    config.data.update(
        problem="selective_copy", train_length=12, valid_length=20, test_lengths=(36,)
    )
    config.train.steps, config.data.train_examples = 800, 25_600
    return config
