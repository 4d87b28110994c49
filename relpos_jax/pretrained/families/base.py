"""What describes a family of Hugging Face models."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from relpos_jax.errors import InputError, checks
from relpos_jax.models import Architecture

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "exact_gelu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}

Arrays = dict[str, Callable[[], np.ndarray]]
"""For each name in a checkpoint, what reads its array. So only one at a time is in memory."""


class Config(dict[str, Any]):
    """A model's config.json. Wherever a key may be absent, its default is that of transformers."""

    def size(self, key: str) -> int:
        checks.integer(key, self.get(key), 1)
        return self[key]

    def activation(self, key: str, default: str) -> str:
        checks.choice(key, self.get(key, default), _ACTIVATIONS)
        return _ACTIVATIONS[self.get(key, default)]

    def require(self, **supported: Any) -> None:
        """Refuses options that change what the model computes, and that the stacks here lack."""
        for key, value in supported.items():
            if self.get(key) not in (None, value):
                raise InputError(f"{key} is {self[key]!r}, and only {value!r} is supported.")


@dataclasses.dataclass(frozen=True)
class Stored:
    """Where a module or an array is in a checkpoint, and how it differs from PyTorch's usual."""

    name: str
    """Of several, joined by "|", the first that is there."""
    inputs_first: bool = False
    """A matrix [inputs, outputs], and not [outputs, inputs]."""
    piece: int | None = None
    """The part of a projection that makes several things at once, such as q, k and v."""
    pieces: int = 3
    by_head: bool = False
    """Whether that projection makes all three for one head, and then for the next."""
    unused_rows: int = 0
    optional: bool = False
    """Zero if absent."""
    as_row: bool = False
    """A vector that is stored as a matrix of one row."""

    @classmethod
    def of(cls, entry: "str | Stored") -> "Stored":
        return cls(entry) if isinstance(entry, str) else entry

    @property
    def names(self) -> list[str]:
        return self.name.split("|")

    def renamed(self, rename: Callable[[str], str]) -> "Stored":
        return dataclasses.replace(self, name="|".join(map(rename, self.names)))


@dataclasses.dataclass(frozen=True)
class Family:
    kind: str
    architecture: Callable[[Config], Architecture]
    prefix: str
    """What a model with a head puts before the names of the body's weights."""
    weights: Mapping[str, str | Stored]
    """From this package's modules and arrays to the checkpoint's. {} is a layer's number."""
    unused: str
    """A pattern for the checkpoint's arrays that play no part in the logits."""
    tokens: Mapping[str, str]
    """How the special tokens are spelled, unless a tokenizer's files say."""
    template: str | None
    """As in `Tokenizer`, for a tokenizer that has none. None if the family's models differ."""
    second_type: int = 0
    """The type id of the second text of a pair."""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """For keys that a config.json may lack."""
    derived: Callable[[Config, Arrays], Arrays] | None = None
    """For arrays that `weights` names and that must be computed from the checkpoint's."""
    untrained_head: str | None = None
    """A pattern for arrays which show that the language-model head was not trained."""

    def config(self, values: Mapping[str, Any]) -> Config:
        return Config({**self.defaults, **values})


def layers(stack: str, stored: str, modules: Mapping[str, str | Stored]) -> dict[str, Stored]:
    """Returns the weight map of a stack's layers, given that of one layer."""
    return {
        f"{stack}/layer_{{}}/{ours}": Stored.of(entry).renamed(lambda x: f"{stored}.{{}}.{x}")
        for ours, entry in modules.items()
    }


def attention(ours: str, stored: str, projections: str) -> dict[str, str]:
    """Returns the weight map of the projections of queries, keys, values and output."""
    pairs = zip(("query", "key", "value", "out"), projections.split(), strict=True)
    return {f"{ours}/{projection}": f"{stored}.{name}" for projection, name in pairs}


def packed(stored: str, **layout: Any) -> dict[str, Stored]:
    """Returns the weight map of one projection that makes queries, keys and values."""
    thirds = enumerate(("query", "key", "value"))
    return {f"self_attention/{name}": Stored(stored, piece=i, **layout) for i, name in thirds}
