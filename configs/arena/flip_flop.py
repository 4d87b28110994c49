"""Give the bit of the last of four writes, among bits to be ignored: up to 16, then 120."""

from ml_collections import ConfigDict

from relpos_jax.tasks import algorithmic

LARGE = {"data.train_length": 128, "data.valid_length": 256, "data.test_lengths": (1024,)}
LARGE |= {"data.train_examples": 320_000}


def get_config() -> ConfigDict:
    config = algorithmic.defaults()
    config.data.update(problem="flip_flop", train_length=16, valid_length=40)
    config.data.update(test_length=0, test_lengths=(120,), rows=32, train_examples=16_000)
    config.data.update(valid_examples=200, test_examples=200)
    config.evaluation.update(rows=20, stop_at_error=True)
    config.model.update(features=64, num_heads=4, num_layers=2, mlp_features=128, dropout=0.0)
    config.train.update(steps=500, eval_every=10_000, checkpoint_every=10_000, select="last")
    config.optimizer.update(name="adamw", learning_rate=5e-3, schedule="cosine", warmup_steps=100)
    config.optimizer.update(weight_decay=0.05, clip_norm=1.0)
    return config
