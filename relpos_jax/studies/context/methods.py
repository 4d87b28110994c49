"""The ways of extending a model that the study compares, by name."""

import re
from collections.abc import Sequence

from relpos_jax import pretrained
from relpos_jax.errors import InputError
from relpos_jax.schemes import RoPE

_SCALINGS = ("linear", "ntk", "yarn")


def possible(model: pretrained.Model) -> tuple[str, ...]:
    """A scaling would replace the one that a model was trained with, so that model gets none."""
    ropes = [part for part in model.arch.position.parts if isinstance(part, RoPE)]
    scalings = _SCALINGS if all(rope.scaling == "none" for rope in ropes) else ()
    return ("none", *scalings, "clip") if ropes else ("none",)


def describe(methods: Sequence[str], train_length: int) -> str:
    """Says what those of the methods do that give no number."""
    notes = [f"`clip` is {train_length // 2:,}."] if "clip" in methods else []
    if set(methods) & set(_SCALINGS):
        notes.append(f"A scaling's factor is the input's length over {train_length:,}.")
    return " ".join(notes)


def apply(method: str, model: pretrained.Model, length: int) -> pretrained.Model:
    """Returns the model as `method` changes it for inputs of `length` tokens.

    A number after "=" is the factor or the clip. Without one, a scaling stretches the training
    length to `length`, and the clip is half the training length.
    """
    assert model.train_length is not None
    match = re.fullmatch(r"(\w+)(?:=(\d+(\.\d+)?))?", method)
    if not match or match[1] not in possible(model) or (match[1] == "none" and match[2]):
        raise InputError(
            f"--methods has {method!r}, but this model can take only {', '.join(possible(model))}. "
            "A factor or a clip follows '=', as in yarn=4 or clip=512."
        )
    name, number = match[1], match[2] and (float if match[3] else int)(match[2])
    try:
        if name == "clip":
            return pretrained.extend(
                model, clip=model.train_length // 2 if number is None else number
            )
        factor = max(length / model.train_length, 1) if number is None else number
        if name == "none" or factor == 1:
            return model
        return pretrained.extend(model, scaling=name, factor=factor)
    except InputError as error:
        raise InputError(f"In --methods {method}: {error}") from None
