"""The base model of Shaw et al. 2018 on WMT14 English-German. docs/wmt.md prepares the data.

--config.position.scheme=sinusoidal gives the paper's absolute baseline.
"""

from ml_collections import ConfigDict

from relpos_jax.tasks import translation


def get_config() -> ConfigDict:
    config = translation.defaults()
    config.data.update(corpus="wmt14", source="en", target="de", vocab_size=32_768)
    # 104 packed rows hold the paper's 25,000 or so tokens a side.
    config.data.update(max_length=256, pack_length=256, batch_tokens=104 * 256)
    config.position.scheme = "shaw"
    config.position.shaw.update(clip=16, per_head=True)
    # The feed-forward layers are half as wide as those of Vaswani et al. 2017.
    config.model.update(features=512, num_heads=8, num_layers=6, mlp_features=1024, norm="post")
    config.model.update(dropout=0.1, attention_dropout=0.0, dtype="bfloat16")
    config.train.update(steps=100_000, label_smoothing=0.1, select="last")
    config.train.update(log_every=100, eval_every=2000, checkpoint_every=2000)
    config.optimizer.update(name="adam", beta1=0.9, beta2=0.98, epsilon=1e-9)
    config.optimizer.update(schedule="paper", learning_rate=1.0, warmup_steps=4000)
    config.decode.update(beam_size=4, alpha=0.6, length_ratio=1.0, length_extra=100)
    return config
