"""Token ids as the inputs of one forward pass, for each kind of model, and what it predicts."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from relpos_jax.data.ragged import Ragged
from relpos_jax.models import Tokens, cross_entropy
from relpos_jax.pretrained.model import Model

LOGITS_AT_ONCE = 256
"""All the logits of a long input would take more memory than the model."""


class Pass(NamedTuple):
    """A model's input. Only an encoder-decoder has a `target`, its decoder's input."""

    ids: tuple[int, ...]
    target: tuple[int, ...] = ()


def whole(model: Model, ids: Sequence[int]) -> Pass:
    """Returns the pass that reads all of `ids`, unmasked. A decoder reads them one slot later."""
    target = from_start(model, ids[:-1]) if model.kind == "encoder-decoder" else ()
    return Pass(tuple(ids), target)


def from_start(model: Model, ids: Sequence[int]) -> tuple[int, ...]:
    assert model.tokenizer.decoder_start is not None
    return (model.tokenizer.decoder_start, *ids)


def fields(inputs: Sequence[Pass]) -> dict[str, Ragged]:
    """Returns the passes as the examples that `shifting.inputs` expects a batch of."""
    names = Pass._fields if inputs[0].target else ("ids",)
    return {name: Ragged.of(getattr(of, name) for of in inputs) for name in names}


@jax.jit
def hidden(model: Model, ids: jax.Array) -> jax.Array:
    return model.hidden(Tokens(ids))


@jax.jit
def predict(model: Model, vectors: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Given some of `hidden`'s vectors, returns each id's loss, and whether it is the likeliest."""

    def of_token(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logits = model.head(pair[0])
        return cross_entropy(logits, pair[1]), logits.argmax() == pair[1]

    return jax.lax.map(of_token, (vectors, ids), batch_size=LOGITS_AT_ONCE)
