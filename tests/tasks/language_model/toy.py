"""A tiny language model on random words."""

import random

from etils import epath

from relpos_jax import config as configs
from relpos_jax.tasks import language_model


def configure(folder, **overrides):
    generator = random.Random(0)
    config = configs.load("text")
    for split, count in [("train", 40), ("valid", 7), ("test", 11)]:
        lines = (generator.choices("abcdefg", k=generator.randint(1, 6)) for _ in range(count))
        (folder / split).write_text("\n".join(map(" ".join, lines)))
        config.data[split] = str(folder / split)
    config.data.update(by_line=True, vocab_kind="word", rows=3, segment_length=3, memory_length=2)
    config.model.update(features=8, num_heads=2, num_layers=1, mlp_features=8)
    config.evaluation.update(rows=2, contexts=(1, 2))
    configs.override(config, overrides)
    return config


def make_task(folder, **overrides):
    return language_model.LanguageModel(configure(folder, **overrides), epath.Path(folder / "run"))
