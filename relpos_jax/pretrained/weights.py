"""Between a checkpoint's arrays and this package's parameters, by a family's weight map."""

import dataclasses
import logging
import math
import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from relpos_jax.errors import InputError
from relpos_jax.models import Architecture
from relpos_jax.pretrained.families.base import Arrays, Family, Stored
from relpos_jax.pretrained.model import param_shapes

logger = logging.getLogger(__name__)

_LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}
# What torch.compile, data parallelism and checkpointing put into a name, at any depth.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter, and the array that fills it."""

    path: str
    shape: tuple[int, ...]
    stored: Stored

    @property
    def _transposed(self) -> bool:
        return self.path.endswith("/kernel") and not self.stored.inputs_first

    @property
    def stored_shape(self) -> tuple[int, ...]:
        # PyTorch has no axis for the heads.
        shape = list(self.shape)
        if self.path.endswith("/out/kernel"):
            shape = [math.prod(shape[:-1]), shape[-1]]
        elif self.path.endswith("/kernel"):
            shape = [shape[0], math.prod(shape[1:])]
        elif "_attention/" in self.path:
            shape = [math.prod(shape)]
        shape[0] += self.stored.unused_rows
        shape[-1] *= 1 if self.stored.piece is None else self.stored.pieces
        return tuple(shape[::-1] if self._transposed else shape)

    def fill(self, arrays: Arrays, dtype: str) -> np.ndarray:
        name = _first(self.stored, arrays)
        if name is None:
            return np.zeros(self.shape, dtype)
        x = arrays[name]()
        if x.shape not in (self.stored_shape, (1, *self.stored_shape)):
            raise InputError(
                f"the weight {name} has shape {x.shape}, but config.json implies "
                f"{self.stored_shape}. Are they of one model?"
            )
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise InputError(f"the weight {name} has dtype {x.dtype}. Give unquantised weights.")
        return self.part(x).astype(dtype, copy=False).reshape(self.shape)

    def part(self, x: np.ndarray) -> np.ndarray:
        """Returns a view of this parameter's numbers in their stored array, to read or write."""
        x = x.reshape(self.stored_shape)[self.stored.unused_rows :]
        x = x.T if self._transposed else x
        if self.stored.piece is not None:
            groups = self.shape[-2] if self.stored.by_head else 1
            x = x.reshape(*x.shape[:-1], groups, self.stored.pieces, -1)[..., self.stored.piece, :]
        return x


def parameters(family: Family, arch: Architecture) -> list[Parameter]:
    """Returns every parameter of the model, with its place in a checkpoint."""

    def locate(path: str) -> Stored:
        number = re.search(r"(?<=/layer_)\d+", path)
        pattern = re.sub(r"/layer_\d+", "/layer_{}", path)
        if pattern in family.weights:
            stored = Stored.of(family.weights[pattern])
        else:
            module, _, leaf = pattern.rpartition("/")
            stored = Stored.of(family.weights[module]).renamed(lambda x: f"{x}.{_LEAVES[leaf]}")
        return stored.renamed(lambda x: x.format(number and number[0]))

    shapes = traverse_util.flatten_dict(param_shapes(family.kind, arch), sep="/")
    return [Parameter(path, x.shape, locate(path)) for path, x in shapes.items()]


def plain_names(family: Family, arrays: Arrays) -> Arrays:
    """Undoes the differences between checkpoints of one model: prefixes, and old norms' names."""
    origins: dict[str, str] = {}
    for name in arrays:
        *modules, leaf = name.split(".")
        parts = [*(x for x in modules if x not in _WRAPPERS), _OLD_LEAVES.get(leaf, leaf)]
        first = origins.setdefault(".".join(parts).removeprefix(family.prefix), name)
        if first != name and not np.array_equal(arrays[first](), arrays[name]()):
            raise InputError(
                f"the weights {first} and {name} are the same parameter, and differ. Give the "
                "checkpoint of one model."
            )
    return {plain: arrays[name] for plain, name in origins.items()}


def tie(family: Family, arrays: Arrays, stated: bool) -> bool:
    """Whether the logits share the inputs' table, as `stated`, and have no other of their own.

    If a tied table was stored under the logits' name alone, `arrays` gains the inputs' name for it.
    """
    inputs, output = (Stored.of(family.weights[f"embedding/{x}table"]) for x in ("", "output_"))
    present = [name for name in inputs.names if name in arrays]
    for name in present[1:]:
        if not np.array_equal(arrays[name](), arrays[present[0]]()):
            raise InputError(
                f"the weights {present[0]} and {name} differ, and only one table of token "
                "embeddings for both stacks is supported."
            )
    if not stated or (of_logits := _first(output, arrays)) is None:
        return bool(stated)
    of_inputs = present[0] if present else inputs.names[0]
    arrays.setdefault(of_inputs, arrays[of_logits])
    return np.array_equal(arrays[of_logits](), arrays[of_inputs]())


def has_head(family: Family, arch: Architecture, arrays: Arrays) -> bool:
    """Whether any array is of a masked-language head that has been trained."""
    if family.untrained_head and any(re.fullmatch(family.untrained_head, x) for x in arrays):
        return False
    head = ("embedding/transform", "embedding/output_bias")
    return any(
        _first(x.stored, arrays) for x in parameters(family, arch) if x.path.startswith(head)
    )


def convert(
    family: Family, arch: Architecture, arrays: Arrays, dtype: str = "float32"
) -> dict[str, Any]:
    """Returns the parameters. Refuses a missing array, and a spare one within a layer."""
    wanted = parameters(family, arch)
    missing = [
        x.stored.names[-1] for x in wanted if not (_first(x.stored, arrays) or x.stored.optional)
    ]
    if missing:
        raise InputError(
            f"these weights are missing: {_some(missing)}. Give a whole checkpoint, saved with "
            "its language-model head."
        )
    known = {name for parameter in wanted for name in parameter.stored.names}
    known.update(Stored.of(family.weights["embedding/output_table"]).names)
    left = [x for x in arrays if x not in known and not re.fullmatch(family.unused, x)]
    layers = tuple({found[0] for name in known if (found := re.match(r".*?\.\d+\.", name))})
    if inside := [x for x in left if x.startswith(layers) or ".lora_" in x]:
        raise InputError(
            f"config.json has no place for these weights: {_some(inside)}. Merge any adapter into "
            "the model, and check that the config is the model's own."
        )
    if left:
        logger.warning("These weights are not part of the language model: %s.", _some(left))
    # An array exists twice while it is read, so the largest go first, when there is most room.
    wanted.sort(key=lambda parameter: -math.prod(parameter.shape))
    params = {x.path: jnp.asarray(x.fill(arrays, dtype)).block_until_ready() for x in wanted}
    return traverse_util.unflatten_dict(params, sep="/")


def checkpoint(family: Family, arch: Architecture, params: Any) -> dict[str, np.ndarray]:
    """The inverse of `convert`, with the names that transformers gives a model with its head."""
    values = traverse_util.flatten_dict(params, sep="/")
    arrays: dict[str, np.ndarray] = {}
    for parameter in parameters(family, arch):
        path, stored, value = parameter.path, parameter.stored, np.asarray(values[parameter.path])
        # Of several names, the first is for a shared table and for T5's layer without a gate.
        is_first = path == "embedding/table" or ("/mlp_in/" in path and not arch.gated_mlp)
        is_head = path.startswith(("embedding/output_", "embedding/transform"))
        name = ("" if is_head else family.prefix) + stored.names[0 if is_first else -1]
        if name not in arrays:
            arrays[name] = np.zeros((1,) * stored.as_row + parameter.stored_shape, value.dtype)
        part = parameter.part(arrays[name])
        part[...] = value.reshape(part.shape)
    return arrays


def _first(stored: Stored, arrays: Arrays) -> str | None:
    return next((name for name in stored.names if name in arrays), None)


def _some(names: list[str], most: int = 6) -> str:
    names = sorted(set(names))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
