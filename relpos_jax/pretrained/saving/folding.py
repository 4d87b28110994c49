"""Moving into the weights what transformers' configs cannot say. The logits stay the same."""

import dataclasses
from typing import Any

import numpy as np
from flax import traverse_util

from relpos_jax.pretrained import retrofitting
from relpos_jax.pretrained.model import Model
from relpos_jax.schemes import Crowding, PerLayer, RoPE, Scheme
from relpos_jax.schemes.base import Sum

Params = dict[str, Any]


def folded(model: Model) -> Model:
    """Returns a decoder with unscaled embeddings, and a RoPE that pairs the halves of a head.

    It lacks the schemes that act in training alone.
    """
    if model.kind != "causal":
        return model
    arch = retrofitting.settled(model).arch
    params = traverse_util.flatten_dict(model.params, sep="/")
    if arch.scale_embedding:
        arch = dataclasses.replace(
            arch,
            scale_embedding=False,
            tied=_scale_table(params, arch.features**0.5, arch.tied),
        )
    layers: list[Scheme] = []
    for index in range(arch.num_layers):
        parts = [x for x in arch.position.for_layer(index).parts if type(x) is not Crowding]
        for at, part in enumerate(parts):
            if type(part) is RoPE:
                width = int(arch.head_dim * part.fraction)
                if part.interleaved:
                    _pair_halves(params, index, width, arch.head_dim)
                parts[at] = _plain(part, width)
        layers.append(Sum(tuple(parts)))
    return model.replace(
        params=traverse_util.unflatten_dict(params, sep="/"),
        arch=dataclasses.replace(arch, position=PerLayer(layers)),
    )


def _scale_table(params: Params, scale: float, tied: bool) -> bool:
    """Returns whether the tables stay tied, as they do if a last norm can undo the scale."""
    last = [name for name in params if name.startswith("decoder/final_norm/")] if tied else []
    if tied and not last:
        params["embedding/output_table"] = params["embedding/table"]
    for name, factor in {"embedding/table": scale, **dict.fromkeys(last, 1 / scale)}.items():
        params[name] = params[name].astype(np.float32) * np.float32(factor)
    return bool(last)


def _pair_halves(params: Params, layer: int, width: int, head_dim: int) -> None:
    """The product of a query and a key does not depend on the order of their channels."""
    order = np.r_[0:width:2, 1:width:2, width:head_dim]
    modules = tuple(f"decoder/layer_{layer}/self_attention/{x}" for x in ("query", "key"))
    params.update({name: x[..., order] for name, x in params.items() if name.startswith(modules)})


def _plain(rope: RoPE, width: int) -> RoPE:
    """NTK scaling is a change of base. A length that the scaling does not read is dropped."""
    if rope.scaling == "ntk" and width > 2 and rope.proportion == 1:
        base = rope.base * rope.factor ** (width / (width - 2))
        rope = dataclasses.replace(rope, base=base, scaling="none", factor=1.0)
    length = None if rope.scaling in ("none", "linear") else rope.train_length
    return dataclasses.replace(rope, interleaved=False, train_length=length)
