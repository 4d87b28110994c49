"""Looks for a wrong digit in a sum that is too long to score whole, in linear time.

It serves the two-layer decoder of the config `addition`, with Shaw attention and `log_scale`:

1. The first layer's keys and values depend only on the token and its clipped offset. So counting
   the keys of each such kind gives that layer exactly.
2. The second layer is estimated for every digit, from the near keys and a sample of the far ones.
3. It is computed exactly for the digits whose estimates look worst.

So an error that is found is real, but one may be missed.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from relpos_jax.core.attention import attention
from relpos_jax.models import Decoder, Tokens
from relpos_jax.tasks.base import Params

_CHUNK, _WINDOW, _SAMPLE = 8192, 64, 256


def suspects(
    model: Decoder, params: Params, ids: np.ndarray, positions: np.ndarray, count: int = 32
) -> tuple[Int[Array, " count"], Float[Array, " count"]]:
    """Returns the indices of `count` tokens of a coupled sum's answer, and their exact margins.

    A margin is the right token's logit less the best other one's, so a negative one is an error.
    `ids` ends with the end mark, which has no position.
    """
    shaw, _ = _schemes(model)
    chunks = _key_counts(ids[:-1], positions, shaw.clip, model.arch.vocab_size)
    hidden = jnp.concatenate([_first_layer(model, params, *chunk) for chunk in chunks])
    return _second_layer(model, params, hidden, ids, positions, count)


def _schemes(model: Decoder) -> Any:
    """Returns the model's `Shaw` and its `LogScale`."""
    return model.arch.position.parts


def _key_counts(
    ids: np.ndarray, positions: np.ndarray, clip: int, vocab_size: int
) -> Iterator[tuple[Int[np.ndarray, " q"], Int[np.ndarray, "q offsets vocab"]]]:
    """Yields some queries' ids, and how many keys each sees of every offset and token."""
    before = np.zeros((len(ids) + 1, vocab_size), np.int32)
    np.cumsum(ids[:, None] == np.arange(vocab_size), axis=0, out=before[1:])
    turns = np.flatnonzero(np.diff(np.diff(positions) > 0)) + 2
    # Each stretch between two turns is sorted, so the keys up to a position are a slice of it.
    stretches = [
        (start, stop, positions[start] < positions[stop - 1], np.sort(positions[start:stop]))
        for start, stop in itertools.pairwise([0, *turns, len(ids)])
    ]
    for first in range(0, len(ids), _CHUNK):
        queries = np.arange(first, min(first + _CHUNK, len(ids)))[:, None]
        limits = positions[queries] + np.arange(-clip, clip, dtype=positions.dtype)
        up_to = np.zeros((*limits.shape, vocab_size), np.int32)
        for start, stop, rises, ordered in stretches:
            size = np.searchsorted(ordered, limits, side="right")
            ends = (start, start + size) if rises else (stop - size, stop)
            low, high = (before[np.minimum(end, queries + 1)] for end in ends)
            up_to += high - low
        yield ids[queries[:, 0]], np.diff(up_to, axis=1, prepend=0, append=before[queries + 1])


@functools.partial(jax.jit, static_argnums=0)
def _first_layer(
    model: Decoder, params: Params, ids: jax.Array, counts: jax.Array
) -> Float[Array, "q features"]:
    bound: Any = model.bind({"params": params})
    layer, (_, scaling) = bound.decoder.layer[0], _schemes(model)
    embedded = bound.embedding(Tokens(jnp.arange(model.arch.vocab_size)[None]))[0]
    normed, tables = layer.self_norm(embedded), layer.position["shaw"]
    q, (k, v) = layer.self_attention.query(normed), layer.self_attention.project(normed)
    k, v = k + tables["keys"][:, None], v + tables["values"][:, None]
    scores = jnp.einsum("qhd,rthd->qhrt", q, k) / q.shape[-1] ** 0.5
    factor = scaling.query_factor({}, counts.sum((1, 2)))[:, None, None, None]
    weights = jax.nn.softmax(factor * scores[ids] + jnp.log(counts)[:, None], axis=(2, 3))
    return _after_attention(layer, embedded[ids], jnp.einsum("qhrt,rthd->qhd", weights, v))


def _after_attention(layer: Any, x: jax.Array, attended: jax.Array) -> jax.Array:
    x += layer.self_attention.out(attended)
    return x + layer.mlp(layer.mlp_norm(x))


@functools.partial(jax.jit, static_argnums=(0, 5))
def _second_layer(
    model: Decoder,
    params: Params,
    hidden: jax.Array,
    ids: jax.Array,
    positions: jax.Array,
    count: int,
) -> tuple[jax.Array, jax.Array]:
    (shaw, scaling), n = _schemes(model), len(hidden)

    def margins(queries: jax.Array, keys: jax.Array, weights: jax.Array) -> jax.Array:
        """Counts each key `weights` times."""
        bound: Any = model.bind({"params": params})
        layer, x = bound.decoder.layer[1], hidden[queries]
        q = layer.self_attention.query(layer.self_norm(x))
        q *= scaling.query_factor({}, queries + 1)[:, None, None]
        k, v = layer.self_attention.project(layer.self_norm(hidden[keys]))
        attended = attention(
            *(q[None], k[None], v[None], shaw, layer.position["shaw"]),
            q_positions=positions[None, queries],
            kv_positions=positions[None, keys],
            mask=((keys <= queries[:, None]) & (weights > 0))[None, None],
            bias=jnp.log(jnp.maximum(weights, 1))[None, None, None],
        )[0]
        x = bound.decoder.final_norm(_after_attention(layer, x, attended))
        logits, right = bound.embedding.logits(x), ids[queries + 1, None]
        is_right = right == jnp.arange(logits.shape[1])
        return logits.sum(1, where=is_right) - logits.max(1, where=~is_right, initial=-jnp.inf)

    # An operand and the mark before it fill `size` tokens. So the separator has index 2 * size.
    size, stride = (n - 1) // 3, -(-n // _SAMPLE)
    marks, sample = size * jnp.arange(3), jnp.arange(stride // 2, n, stride)

    def estimate(first: jax.Array) -> jax.Array:
        """The margins of the tokens that are written after those at positions from `first` on."""
        columns = first + jnp.arange(-shaw.clip, _WINDOW + shaw.clip)
        near = jnp.stack([size - columns, 2 * size - columns, 2 * size + columns])
        exists = (columns > 0) & (columns < jnp.array([size, size, size + 1])[:, None])
        at = positions[sample]
        far = (at > 0) & ((at < columns[0]) | (at > columns[-1]))
        keys = jnp.concatenate([marks, near.ravel().clip(0, n - 1), sample])
        weights = jnp.concatenate([jnp.ones(3), exists.ravel(), stride * far])
        return margins(jnp.minimum(2 * size + first + jnp.arange(_WINDOW), n - 1), keys, weights)

    estimates = jax.lax.map(estimate, jnp.arange(0, size + 1, _WINDOW)).ravel()[: size + 1]
    queries = 2 * size + jnp.argsort(estimates)[:count]
    return queries + 1, margins(queries, jnp.arange(n), jnp.ones(n))
