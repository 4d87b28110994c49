"""Adding relative positions to a trained model, and taking its absolute ones away."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
from flax import traverse_util

from relpos_jax.errors import InputError
from relpos_jax.pretrained.model import Model, param_shapes, random_params
from relpos_jax.schemes import NoPE, PerLayer, Scheme

logger = logging.getLogger(__name__)


def retrofit(model: Model, scheme: Scheme) -> Model:
    """Returns the model with `scheme` added to its self-attention, with tables of zeros.

    So the outputs are unchanged until it is trained. A scheme that has no parameters to make zero,
    such as `ALiBi` or `RoPE`, changes them at once, with a warning.
    """
    arch = with_scheme(model, scheme).arch
    for part in scheme.parts:
        if _acts_at_once(part, arch.num_heads, arch.head_dim):
            logger.warning(
                "%r has no table to set to zero, so it changes the outputs at once.", part
            )
    old = traverse_util.flatten_dict(model.params)

    def new_params() -> dict[tuple[str, ...], jax.Array]:
        fresh = traverse_util.flatten_dict(random_params(model.kind, arch, jax.random.key(0)))
        new = {path: x for path, x in fresh.items() if path not in old}
        return {x: jnp.zeros_like(new[x]) if is_zeroed(x, scheme.parts) else new[x] for x in new}

    kept = traverse_util.flatten_dict(param_shapes(model.kind, arch)).keys() & old.keys()
    params = {path: old[path] for path in kept} | jax.jit(new_params)()
    return model.replace(params=traverse_util.unflatten_dict(params), arch=arch)


def is_zeroed(path: Sequence[str], added: Iterable[Scheme]) -> bool:
    """Says whether a new parameter starts at zero. A product of two could never leave it."""
    owners = (part for part in added if part.name in path)
    return any(part.zeroed is None or set(part.zeroed) & set(path) for part in owners)


def with_scheme(model: Model, scheme: Scheme) -> Model:
    """Adds `scheme` to the architecture, and leaves the parameters alone."""
    if not isinstance(scheme, Scheme):
        raise InputError(f"scheme is {scheme!r}; give a scheme, such as rp.Shaw(16).")
    added = scheme.select(lambda part: part != NoPE())
    for part in added.parts:
        if part.is_absolute(model.arch.features):
            raise InputError(
                f"{part!r} is an absolute scheme, and would change the model's inputs; "
                "add a relative one, such as shaw or t5."
            )
        if part.name in (old.name for old in model.arch.position.parts):
            raise InputError(f"The model already has the scheme {part.name}; add another, or none.")
    position = model.arch.position + added if added.parts else model.arch.position
    return model.replace(arch=dataclasses.replace(model.arch, position=position))


def faded(model: Model) -> Model:
    """Returns the model as it is with a gate of zero. It reads no table, so none limits it."""
    absolute = [part for part in model.arch.position.parts if part.is_absolute(model.arch.features)]
    if both := [part for part in absolute if part.in_attention]:
        raise InputError(
            f"{both[0]!r} also acts in attention, which would be lost with its embedding. To fade "
            "that, write the two as separate schemes."
        )
    return without(model, lambda part: part in absolute)


def settled(model: Model) -> Model:
    """Drops what moves positions in training alone, and so frees the rows that it kept spare."""
    return without(model, lambda part: not part.stands_alone and not _moves_in_evaluation(part))


def without(model: Model, unwanted: Callable[[Scheme], bool]) -> Model:
    position = model.arch.position.select(lambda part: not unwanted(part))
    if not any(part.stands_alone for part in position.parts):
        position = NoPE()
    elif len(position.parts) == 1 and not isinstance(position, PerLayer):
        (position,) = position.parts
    return model.replace(arch=dataclasses.replace(model.arch, position=position))


def _acts_at_once(part: Scheme, num_heads: int, head_dim: int) -> bool:
    params = jax.eval_shape(lambda: part.init(jax.random.key(0), num_heads, head_dim))
    has_zeros = bool(params) and part.zeroed != ()
    return (part.in_attention and part != NoPE() and not has_zeros) or _moves_in_evaluation(part)


def _moves_in_evaluation(part: Scheme) -> bool:
    if not part.keeps_offsets:
        return True
    with jax.ensure_compile_time_eval():
        return bool(part.reposition(jnp.array([[0]]), jnp.array([[1]]), None).any())
