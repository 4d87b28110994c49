"""A language model of your own text, small enough to train on a laptop.

    relpos train --config text --config.data.train=book.txt

holds out the end of the file, or whole documents of a corpus that has several, unless
--config.data.valid and --config.data.test name other files.
"""

from ml_collections import ConfigDict

from relpos_jax.tasks import language_model


def get_config() -> ConfigDict:
    config = language_model.defaults()
    config.data.update(corpus="files", vocab_kind="bpe", vocab_size=4000)
    config.data.update(rows=16, segment_length=64, memory_length=64, held_out_bytes=250_000)
    config.position.scheme = "shaw"
    config.model.update(features=128, num_heads=4, num_layers=2, mlp_features=256, norm="pre")
    config.model.update(dropout=0.1, attention_dropout=0.0)
    config.train.update(steps=2000, eval_every=250)
    config.optimizer.update(name="adamw", learning_rate=3e-3, warmup_steps=100, clip_norm=1.0)
    # Unlike a decay to zero, this schedule lets a finished run go on with more steps.
    config.optimizer.schedule = "inverse_sqrt"
    return config
