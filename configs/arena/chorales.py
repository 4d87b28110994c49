"""Predict the next pitch of a Bach chorale, after training on one bar. The long input has eight."""

from ml_collections import ConfigDict

from relpos_jax.config import load

LARGE = {"data.segment_length": 256, "train.steps": 2000, "model.dropout": 0.3}
LARGE |= {"evaluation.valid_stretch_length": 512, "evaluation.stretch_length": 1024}


def get_config() -> ConfigDict:
    return load("arena/novels", {"data.corpus": "jsb"})
