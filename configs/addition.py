"""Addition of 1,000 digits after training on at most 10. See docs/addition.md.

Digits of equal significance share a position, which is knowledge of the task that we supply. Shaw's
clipped offsets between such positions are the same at any length, and crowding trains the model to
ignore any number of far keys. The settings were chosen on sums of at most 100 digits, but the
method was devised knowing how a prototype scored on 1,000 and 5,000.
"""

from ml_collections import ConfigDict

from relpos_jax.tasks import algorithmic


def get_config() -> ConfigDict:
    config = algorithmic.defaults()
    config.data.update(problem="coupled_addition", train_length=10, rows=32, buckets=2)
    config.data.update(test_length=0, test_lengths=(100, 1000), test_examples=100)
    config.data.update(extra_train="coupled_unequal,coupled_heavy", train_examples=50_000)
    config.evaluation.update(rows=20, stop_at_error=True)
    config.position.scheme = "shaw+crowding"
    config.position.shaw.update(clip=2, per_head=True)
    config.position.crowding.update(clip=2, most=1e6)
    config.model.update(features=64, num_heads=4, num_layers=2, mlp_features=256)
    config.model.update(dropout=0.0, attention_dropout=0.0)
    config.train.update(steps=3000, eval_every=1000, checkpoint_every=1000, log_every=100)
    config.optimizer.update(name="adamw", learning_rate=6e-3, schedule="cosine", warmup_steps=200)
    config.optimizer.update(weight_decay=0.05, clip_norm=1.0)
    return config
