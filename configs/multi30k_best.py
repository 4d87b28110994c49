"""Our best Multi30k recipe, on the lower-cased, tokenised text that most papers score."""

from ml_collections import ConfigDict

from relpos_jax.config import load


def get_config() -> ConfigDict:
    config = load("multi30k")
    config.data.update(corpus="multi30k_tok", vocab_size=5000, batch_tokens=2400)
    config.model.update(num_layers=4, dropout=0.2)
    config.train.update(steps=7000, eval_every=500)
    config.optimizer.warmup_steps = 500
    config.decode.update(beam_size=5, alpha=1.4)
    return config
