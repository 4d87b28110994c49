"""distilgpt2 with Shaw's relative positions and T5's bias in place of its absolute embedding.

The old embedding fades to nothing over the first steps. The result is the same under any shift of
all tokens, and reads inputs of any length, each layer through a window. To fine-tune on your own
documents, add

    --config.data.corpus=files --config.data.train=text.txt
"""

from ml_collections import ConfigDict

from relpos_jax.tasks import language_model


def get_config() -> ConfigDict:
    config = language_model.defaults()
    config.pretrained.update(model="distilbert/distilgpt2", train="all", fade_steps=400)
    # The loss barely moves until the gate is below 0.2, so most of the fade is spent near there.
    config.pretrained.update(fade_power=3.0, new_rate_factor=100.0)
    config.position.scheme = "shaw+t5+window"
    config.position.shaw.update(clip=(16, 0), per_head=True)
    config.position.t5.share_layers = False
    # No input then has a distance or a number of keys that training lacked. Segments are longer
    # than the window, so that the model also learns to do without their first token.
    config.position.window.size = 128
    config.model.update(dropout=0.0, attention_dropout=0.0)
    config.data.update(corpus="wikitext2_excerpt", rows=2, segment_length=256, memory_length=0)
    config.evaluation.update(contexts=(1, 8, 32), rows=1)
    config.train.update(steps=800, log_every=10, eval_every=400, checkpoint_every=200)
    config.optimizer.update(name="adamw", learning_rate=1e-4, schedule="linear", warmup_steps=20)
    config.optimizer.clip_norm = 1.0
    return config
