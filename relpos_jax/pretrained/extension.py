"""Making a model with RoPE read beyond its training length, with no training."""

import dataclasses
import logging
from typing import Any

from relpos_jax.errors import InputError, checks
from relpos_jax.pretrained.model import Model
from relpos_jax.schemes import PerLayer, RoPE, Scheme
from relpos_jax.schemes.base import Sum

logger = logging.getLogger(__name__)


def extend(model: Model, **options: Any) -> Model:
    """Returns the same weights with these options of their `RoPE` changed, in every layer.

    Give `clip=1024`, say, or `scaling="yarn", factor=4`. YaRN's `train_length` is by default that
    of the model's own scaling, or else the model's. Layers without RoPE, and windows, are kept.
    """
    if not isinstance(model, Model):
        raise InputError(
            f"model is a {type(model).__name__}; give what rp.pretrained.load returns."
        )
    for name in options:
        checks.choice("An option of RoPE", name, [f.name for f in dataclasses.fields(RoPE)])
    if options.get("scaling", "none") != "none" and "factor" not in options:
        raise InputError(f"scaling is {options['scaling']!r} with no factor; give one, such as 4.")
    arch = model.arch
    ropes = [x for x in arch.position.parts + arch.of_decoder.parts if isinstance(x, RoPE)]
    if not ropes:
        raise InputError(
            f"The model's scheme is {arch.position!r}, which has no RoPE to extend. To give it "
            "relative positions, use retrofit."
        )
    if ropes[0].scaling != "none" and options.keys() & {"scaling", "factor"}:
        logger.warning(
            "warning: this replaces the model's own scaling, %r by %g, and does not add to it.",
            *(ropes[0].scaling, ropes[0].factor),
        )

    def changed(scheme: Scheme) -> Scheme:
        if isinstance(scheme, PerLayer):
            return PerLayer([changed(layer) for layer in scheme.schemes])
        if isinstance(scheme, Sum):
            return Sum(tuple(map(changed, scheme.parts)))
        if not isinstance(scheme, RoPE):
            return scheme
        defaults: dict[str, Any] = {"factor": 1.0} if options.get("scaling") == "none" else {}
        if options.get("scaling") in ("yarn", "llama3"):
            defaults["train_length"] = scheme.train_length or model.train_length
        return dataclasses.replace(scheme, **defaults | options)

    positions = changed(arch.position), arch.decoder_position and changed(arch.decoder_position)
    return model.replace(
        arch=dataclasses.replace(arch, position=positions[0], decoder_position=positions[1])
    )
