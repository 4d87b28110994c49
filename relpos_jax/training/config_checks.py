"""What can be seen to be wrong with a config before any data is read."""

import json
import math

from ml_collections import ConfigDict

from relpos_jax import tasks
from relpos_jax.config import RECORD_FIELDS, flatten
from relpos_jax.config.fields import refuse, unread
from relpos_jax.errors import InputError, checks
from relpos_jax.schemes.table import all_parts
from relpos_jax.training.devices import PLACEMENTS
from relpos_jax.training.optimizer import optimizer

# Each field lies in [low, high).
_RANGES = {
    "seed": (0, 2**32),
    "train.steps": (1, 2**31),
    "train.log_every": (1, math.inf),
    "train.eval_every": (1, math.inf),
    "train.checkpoint_every": (1, math.inf),
    "train.average_last": (1, math.inf),
    "train.accumulate": (1, math.inf),
    "train.sequence_shards": (1, math.inf),
    "train.label_smoothing": (0, 1),
    "optimizer.learning_rate": (0, math.inf),
    "optimizer.warmup_steps": (0, 2**31),
    "optimizer.weight_decay": (0, math.inf),
    "optimizer.clip_norm": (0, math.inf),
    "optimizer.beta1": (0, 1),
    "optimizer.beta2": (0, 1),
    "optimizer.epsilon": (0, math.inf),
}


def check_config(config: ConfigDict) -> None:
    """Raises `InputError` for what is wrong with `config`, as far as that shows without data."""
    values = config.to_dict()
    for name, value in values.items():
        if name in RECORD_FIELDS or not (name in ("task", "seed") or isinstance(value, dict)):
            raise InputError(
                f"Unknown config field {name}. The top level holds task, seed and sections such "
                f"as train, none of them named {', '.join(RECORD_FIELDS)}."
            )
    fields = flatten(values)
    for name, value in fields.items():
        try:
            json.dumps(value)
        except TypeError:
            raise InputError(f"{name} is {value!r}. Use numbers, text or tuples of them.") from None
    for name, (low, high) in _RANGES.items():
        if fields[name] is None or not low <= fields[name] < high:
            below = f" and below {high}" if high < math.inf else ""
            raise InputError(f"{name} must be at least {low}{below}, but is {fields[name]}.")
    checks.choice("train.parallel", config.train.parallel, PLACEMENTS)
    checks.choice("train.select", config.train.select, ("auto", "last", "best", "average"))
    optimizer(config)
    all_parts(values["position"])
    refuse(unread(config), f"position.scheme={config.position.scheme}")
    tasks.find(config.task)
