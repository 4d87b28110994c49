"""Making a model with RoPE read beyond its training length, with no training."""

import dataclasses
from typing import Any

from relpos_jax.errors import InputError, checks
from relpos_jax.pretrained.model import Model
from relpos_jax.schemes import PerLayer, RoPE, Scheme
from relpos_jax.schemes.base import Sum

_UNSCALED = {
    name: getattr(RoPE, name)
    for name in ("factor", "attention_factor", "truncate", "short_factor", "long_factor", "long")
}


def extend(model: Model, **options: Any) -> Model:
    """Returns the same weights with these options of their `RoPE` changed, in every layer.

    Give `clip=1024`, say, or `scaling="yarn", factor=4`. A scaling's `train_length` is by default
    the model's. A model that has a scaling refuses another. Layers without RoPE, and windows, are
    kept.
    """
    if not isinstance(model, Model):
        raise InputError(
            f"model is a {type(model).__name__}; give what rp.pretrained.load returns."
        )
    for name in options:
        checks.choice("An option of RoPE", name, [f.name for f in dataclasses.fields(RoPE)])
    if options.get("scaling", "none") not in ("none", "hope") and "factor" not in options:
        raise InputError(f"scaling is {options['scaling']!r} with no factor; give one, such as 4.")
    arch = model.arch
    ropes = [x for x in arch.position.parts + arch.of_decoder.parts if isinstance(x, RoPE)]
    if not ropes:
        raise InputError(
            f"The model's scheme is {arch.position!r}, which has no RoPE to extend. To give it "
            "relative positions, use retrofit."
        )
    own = next((rope for rope in ropes if rope.scaling != "none"), None)
    if own and options.keys() & {"scaling", "factor"} and options.get("scaling") != "none":
        raise InputError(
            f"The model has a scaling of its own, {own.scaling!r} by {own.factor:g}, which this "
            "would replace. Give a clip, or to drop that scaling, first extend with scaling='none'."
        )

    def changed(scheme: Scheme) -> Scheme:
        if isinstance(scheme, PerLayer):
            return PerLayer([changed(layer) for layer in scheme.schemes])
        if isinstance(scheme, Sum):
            return Sum(tuple(map(changed, scheme.parts)))
        if not isinstance(scheme, RoPE):
            return scheme
        defaults = dict(_UNSCALED) if options.get("scaling") == "none" else {}
        if options.get("scaling") in ("yarn", "llama3", "longrope", "hope"):
            defaults["train_length"] = scheme.train_length or model.train_length
        return dataclasses.replace(scheme, **defaults | options)

    positions = changed(arch.position), arch.decoder_position and changed(arch.decoder_position)
    return model.replace(
        arch=dataclasses.replace(arch, position=positions[0], decoder_position=positions[1])
    )
