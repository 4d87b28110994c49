"""Which scheme works beyond the training length? Kazemnejad et al. 2023 with a small model.

Lengths and steps were chosen by validation accuracy at seen lengths alone. Shaw attention has a row
for each clip, since picking one by its accuracy at unseen lengths would be picking on test data.
FIRE's threshold and Inkling's extent are 8 tokens, so that training goes beyond them. Neither was
tuned.
"""

from collections.abc import Callable, Iterable
from typing import Any

from ml_collections import ConfigDict

from relpos_jax.config import load

SEEDS = (0, 1, 2)


def _shaw(clip: int) -> dict[str, Any]:
    return {"position.scheme": "shaw", "position.shaw.clip": (clip, 0)}


OF_THE_PAPER = ("none", "sinusoidal", "t5", "alibi", "rope")
VARIANTS: dict[str, dict[str, Any]] = {
    **{scheme: {"position.scheme": scheme} for scheme in OF_THE_PAPER},
    **{f"shaw, clip {clip}": _shaw(clip) for clip in (2, 4, 16)},
    "fire": {"position.scheme": "fire", "position.fire.threshold": 8.0},
    "forgetting": {"position.scheme": "forgetting"},
    "inkling": {"position.scheme": "inkling", "position.inkling.extent": 8},
}
# Addition takes the most steps, and all of these score 0 on longer numbers.
ON_ADDITION = (*OF_THE_PAPER, "shaw, clip 16")

FIELDS = ("data.train_length", "data.test_length", "data.buckets", "train.steps")
PROBLEMS = {
    "copy": (8, 16, 2, 2500),
    "reverse": (8, 16, 2, 2500),
    "copy_same": (8, 16, 1, 1000),
    "scan": (25, 48, 2, 2500),
    "addition": (3, 6, 1, 8000),
}


def get_config() -> ConfigDict:
    return load("length")


def sweep(add: Callable[..., None], problems: Iterable[str] = PROBLEMS) -> None:
    for problem in problems:
        changes = {"data.problem": problem, **dict(zip(FIELDS, PROBLEMS[problem], strict=True))}
        for name in ON_ADDITION if problem == "addition" else VARIANTS:
            add(changes | VARIANTS[name], name=name, group=problem)
