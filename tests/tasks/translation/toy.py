"""A corpus of three pairs, and a model that learns it in seconds."""

from relpos_jax import config as configs

PAIRS = {"a b": "x y", "b a": "y x z", "a": "z"}


def configure(folder, scheme):
    table = folder / "pairs.tsv"
    table.write_text("".join(f"{source}\t{target}\n" for source, target in PAIRS.items()))
    config = configs.load("parallel_text", {"position.scheme": scheme})
    config.data.update(train=str(table), valid=str(table), test=str(table))
    config.data.update(source="en", target="de", buckets=1, vocab_kind="word")
    config.model.update(features=16, num_heads=2, num_layers=1, mlp_features=16, dropout=0.0)
    config.train.steps = 40
    config.optimizer.update(learning_rate=0.02, warmup_steps=5)
    config.decode.update(width=4, batch_tokens=16, length_extra=2)
    return config
