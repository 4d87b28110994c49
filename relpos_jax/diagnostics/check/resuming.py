"""A short run on all the devices must learn, and give the same losses when stopped and resumed."""

import json
import tempfile
from pathlib import Path

import numpy as np

from relpos_jax import config, training
from relpos_jax.diagnostics.check.findings import Findings
from relpos_jax.storage import bundled

_STEPS = 60
# Not zero, since a GPU adds up some gradients in no fixed order.
_TOLERANCE = 5e-3
_SETTINGS = {
    "position.scheme": "shaw",
    "model.num_layers": 1,
    "model.dropout": 0.1,
    "data.buckets": 1,
    "data.train_examples": 2000,
    "data.valid_examples": 32,
    "data.test_examples": 32,
    "data.test_length": 9,
    "train.log_every": 1,
    "train.select": "last",
    "optimizer.schedule": "inverse_sqrt",
    "optimizer.warmup_steps": 10,
}


def check() -> Findings:
    unbroken, resumed = _losses(_STEPS), _losses(_STEPS // 2, _STEPS)
    difference = float(np.abs(np.divide(resumed, unbroken) - 1).max())
    failures = []
    if not unbroken[-1] < 0.8 * unbroken[0]:
        failures.append(f"The loss went from {unbroken[0]:.3f} only to {unbroken[-1]:.3f}.")
    if not difference <= _TOLERANCE:
        failures.append(f"A resumed run's losses are off an unbroken run's by {difference:.1e}.")
    text = (
        f"## Training\n\nIn {_STEPS} steps of learning to copy, the loss went from "
        f"{unbroken[0]:.3f} to {unbroken[-1]:.3f}. A run that was stopped halfway and resumed had "
        f"the same losses to within {difference:.1e} of their size ({_TOLERANCE:.0e} is allowed)."
    )
    return Findings(text, {"unbroken": unbroken, "resumed": resumed}, failures)


def _losses(*stops: int) -> list[float]:
    file = str(bundled.files("configs")["length"])  # By name, a user's file could shadow it.
    with tempfile.TemporaryDirectory() as folder:
        for steps in stops:
            training.train(config.load(file, _SETTINGS | {"train.steps": steps}), folder)
        rows = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(row)["loss"] for row in rows]
