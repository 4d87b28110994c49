"""The bundled configs and sweeps, cut down to train in seconds."""

import itertools
import runpy

from relpos_jax import config as configs
from relpos_jax.storage import bundled

SMALLER = {
    "train.steps": 2,
    "optimizer.warmup_steps": 1,
    "data.buckets": 1,
    "data.rows": 2,
    "data.batch_tokens": 512,
    "data.train_examples": 100,
    "data.valid_examples": 30,
    "data.test_examples": 30,
    "decode.beam_size": 1,
    "decode.length_ratio": 0.0,
    "decode.length_extra": 3,
    "evaluation.contexts": (2,),
}
FROM_SCRATCH = {
    "model.features": 8,
    "model.num_heads": 2,
    "model.num_layers": 1,
    "model.mlp_features": 8,
    "data.vocab_size": 200,
}


def stand_ins(folder):
    """Writes a file in place of each bundled config. `--config` prefers it to the bundled name."""
    for name in bundled.files("configs"):
        if name.startswith("arena/"):  # Its standings are of the real ones.
            continue
        for file in (folder / name, folder / "configs" / f"{name}.py"):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(
                f"from tests.docs import reduced\nglobals().update(reduced.definitions({name!r}))\n"
            )


def definitions(name):
    whole = runpy.run_path(str(bundled.files("configs")[name]))

    def get_config():
        config = whole["get_config"]()
        fields = configs.flatten(config.to_dict())
        changes = SMALLER | ({} if fields.get("pretrained.model") else FROM_SCRATCH)
        if fields.get("pretrained.fade_steps"):
            changes["pretrained.fade_steps"] = 1
        if fields.get("data.test_lengths"):
            changes |= {"data.test_lengths": (12,), "data.test_examples": 10}
            del changes["model.num_layers"]  # `relpos long_sums` needs both.
        if config.task == "algorithmic" or fields.get("data.corpus") == "scan":
            del changes["data.vocab_size"]
        configs.override(config, {field: changes[field] for field in changes.keys() & fields})
        return config

    def sweep(add):
        """Adds the first variant. Of the length study it adds two on SCAN, to compare attention."""
        calls = []
        whole["sweep"](lambda changes, **names: calls.append((changes, names)))
        chosen = (call for call in calls if call[1].get("group", "scan") == "scan")
        for changes, names in itertools.islice(chosen, 2 if name == "sweeps/length" else 1):
            add({field: changes[field] for field in changes.keys() - SMALLER}, **names)

    return {"__doc__": whole["__doc__"], "get_config": get_config, "sweep": sweep}
