"""Predict the next piece of a novel, after training on segments of 64. The long input has 512."""

from ml_collections import ConfigDict

from relpos_jax.tasks import language_model

LARGE = {"data.corpus": "books", "data.vocab_size": 8192, "data.segment_length": 512}
LARGE |= {"evaluation.valid_stretch_length": 1024, "evaluation.stretch_length": 4096}
LARGE |= {"train.steps": 2000, "model.dropout": 0.1}


def get_config() -> ConfigDict:
    config = language_model.defaults()
    config.data.update(corpus="books_excerpt", vocab_kind="bpe", vocab_size=512)
    config.data.update(rows=16, segment_length=64, memory_length=0)
    config.evaluation.update(contexts=(1,), rows=4, valid_stretch_length=128, stretch_length=512)
    config.model.update(features=64, num_heads=4, num_layers=2, mlp_features=128, dropout=0.0)
    config.train.update(steps=800, eval_every=10_000, checkpoint_every=10_000, select="last")
    config.optimizer.update(name="adamw", learning_rate=1e-2, schedule="cosine", warmup_steps=100)
    config.optimizer.update(weight_decay=0.05, clip_norm=1.0)
    return config
