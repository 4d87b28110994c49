"""GPT-2's smallest size with today's layers, on 10 billion tokens of FineWeb-Edu, for 8 H100s.

The batch of half a million tokens, the schedule and the optimiser are those of GPT-3's model of
this size (Brown et al. 2020). It has been compiled for those GPUs, and never trained.
"""

from ml_collections import ConfigDict

from relpos_jax import config as configs


def get_config() -> ConfigDict:
    config = configs.load("pretrain")
    config.data.update(corpus="files", train="hf://datasets/HuggingFaceFW/fineweb-edu/sample/10BT")
    config.data.update(tokenizer="openai-community/gpt2", held_out_bytes=20_000_000)
    config.data.update(rows=512, segment_length=1024)
    config.model.update(features=768, num_heads=12, num_layers=12, mlp_features=2048)
    config.model.dtype = "bfloat16"
    config.evaluation.update(rows=32, stretch_length=4096, stretches=256)
    config.train.update(steps=19_000, accumulate=2, eval_every=1000, checkpoint_every=1000)
    config.optimizer.update(learning_rate=6e-4, warmup_steps=715, epsilon=1e-8)
    return config
