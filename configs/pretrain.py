"""A decoder of today's kind, trained on 38 novels in about 5 minutes on a laptop.

It is scored in bits per byte, and by position up to four times its training length. For your own
documents, add

    --config.data.corpus=files --config.data.train=corpus/
"""

from ml_collections import ConfigDict

from relpos_jax.tasks import language_model


def get_config() -> ConfigDict:
    config = language_model.defaults()
    config.data.update(corpus="books", vocab_kind="bpe", vocab_size=2048)
    config.data.update(rows=16, segment_length=128, memory_length=0)
    config.position.scheme = "rope"
    config.model.update(features=128, num_heads=4, num_layers=3, mlp_features=352)
    config.model.update(activation="silu", gated_mlp=True, rms_norm=True, biases=False)
    config.model.update(query_key_norm=True, scale_embedding=False, dropout=0.0)
    config.evaluation.update(contexts=(1,), rows=16, stretch_length=512)
    config.train.update(steps=500, eval_every=500, checkpoint_every=250, select="last")
    config.optimizer.update(name="adamw", learning_rate=4e-3, schedule="cosine", warmup_steps=50)
    config.optimizer.update(beta2=0.95, weight_decay=0.1, clip_norm=1.0)
    return config
