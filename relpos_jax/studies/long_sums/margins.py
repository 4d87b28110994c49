"""Looks for a wrong digit in a sum that is too long to score whole, in linear time.

It serves the two-layer decoder of the config `addition`, with or without `log_scale`:

1. The first layer's keys and values depend only on the token and its clipped offset. So counting
   the keys of each such kind gives that layer exactly.
2. The second layer is estimated for every digit, from the near keys and a sample of the far ones.
3. It is computed exactly for the digits whose estimates look worst.

So an error that is found is real, but one may be missed.

An operand and the mark before it fill `size` slots. So the three marks are at 0, size and 2 * size,
and the digits of position p at size - p, 2 * size - p and 2 * size + p.
"""

import functools
import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from relpos_jax.models import Decoder, Tokens
from relpos_jax.schemes import Shaw
from relpos_jax.tasks.base import Params

_CHUNK, _SAMPLE = 512, 128


class _Share(NamedTuple):
    """Attention to some of the keys: the logarithm of their total weight, and their mean value."""

    log_weight: Float[Array, "*parts q h"]
    value: Float[Array, "*parts q h d"]


@functools.partial(jax.jit, static_argnames=("model", "count"))
def suspects(
    model: Decoder, params: Params, ids: jax.Array, positions: jax.Array, count: int = 32
) -> tuple[Int[Array, " count"], Float[Array, " count"]]:
    """Returns the indices of `count` tokens of a coupled sum's answer, and their exact margins.

    A margin is the right token's logit less the best other one's, so a negative one is an error.
    `ids` ends with the end mark, which has no position.
    """
    n = len(positions)
    size, stride = n // 3, -(-n // _SAMPLE)
    before = jnp.cumsum(jax.nn.one_hot(jnp.r_[-1, ids], model.arch.vocab_size, dtype=int), axis=0)

    def first_layer(slots: jax.Array) -> tuple[jax.Array, ...]:
        counts = _key_counts(before, slots, positions[slots], size, _clip(model))
        return _first_layer(model, params, ids[slots], counts)

    x, k, v = (y.reshape(-1, *y.shape[2:]) for y in jax.lax.map(first_layer, _chunks(0, n)))

    def margins(queries: jax.Array, far: Int[Array, "parts k"], times: int) -> jax.Array:
        """Reads the near keys, and counts each far key among `far` so many times."""
        bound: Any = model.bind({"params": params})
        layer, at = bound.decoder.layer[1], positions[queries, None]
        q = layer.self_attention.query(layer.self_norm(x[queries]))
        q *= _query_factor(model, queries + 1)[:, None, None]
        tables, clip = layer.position["shaw"], _clip(model)

        def of_far(keys: jax.Array) -> _Share:
            offsets = positions[keys] - at
            seen = (abs(offsets) >= clip) & (positions[keys] > 0) & (keys <= queries[:, None])
            return _far_share(q, k[keys], v[keys], tables, offsets > 0, seen)

        near, seen = _near_keys(at, size, clip)
        rows = (positions[near] - at).clip(-clip, clip) + clip
        of_near = _near_share(
            q, k[near] + tables["keys"][rows], v[near] + tables["values"][rows], seen
        )
        log_weights, values = jax.lax.map(of_far, far)
        shares = jax.nn.softmax(jnp.r_[of_near.log_weight[None], log_weights + jnp.log(times)], 0)
        attended = (shares[..., None] * jnp.r_[of_near.value[None], values]).sum(0)
        final = bound.decoder.final_norm(_after_attention(layer, x[queries], attended))
        logits = bound.embedding.logits(final)
        is_right = ids[queries + 1, None] == jnp.arange(logits.shape[1])
        return logits.sum(1, where=is_right) - logits.max(1, where=~is_right, initial=-jnp.inf)

    sample = jnp.arange(stride // 2, n, stride)[None]
    estimates = jax.lax.map(lambda queries: margins(queries, sample, stride), _chunks(2 * size, n))
    _, worst = jax.lax.top_k(-estimates.ravel()[: size + 1], min(count, size + 1))
    return 2 * size + worst + 1, margins(2 * size + worst, _chunks(0, n), 1)


def _chunks(start: int, stop: int) -> Int[Array, "chunks slots"]:
    """The last chunk runs past `stop`. No query sees those slots, and their results are dropped."""
    return jnp.arange(start, stop, _CHUNK)[:, None] + jnp.arange(_CHUNK)


def _clip(model: Decoder) -> int:
    return next(cast(int, x.clip) for x in model.arch.position.parts if isinstance(x, Shaw))


def _query_factor(model: Decoder, keys_seen: jax.Array) -> jax.Array:
    """The usual scale of the logits, times that of `log_scale`."""
    factors = (part.query_factor({}, keys_seen) for part in model.arch.position.parts)
    usual = jnp.full(len(keys_seen), model.arch.head_dim**-0.5)
    return math.prod((x for x in factors if x is not None), start=usual)


def _key_counts(
    before: Int[Array, "n vocab"], slots: jax.Array, at: jax.Array, size: int, clip: int
) -> Int[Array, "q offsets vocab"]:
    """How many keys of each offset and token a query sees, given each token's count by slot."""
    limits = at[:, None] + jnp.arange(-clip, clip)
    digits = jnp.minimum(limits, size - 1)
    # The keys up to a position are the first mark, and a slice around each of the other two.
    slices = ((0, 1), (size - digits, size + 1), (2 * size - digits, 2 * size + limits + 1))
    ends = slots[:, None] + 1
    up_to = sum(before[jnp.minimum(b, ends)] - before[jnp.minimum(a, ends)] for a, b in slices)
    return jnp.diff(up_to * (limits >= 0)[..., None], axis=1, prepend=0, append=before[ends])


def _first_layer(
    model: Decoder, params: Params, ids: jax.Array, counts: jax.Array
) -> tuple[Float[Array, "q features"], Float[Array, "q h d"], Float[Array, "q h d"]]:
    """Returns its output, and the keys and values that the second layer makes of that."""
    bound: Any = model.bind({"params": params})
    layer, second = bound.decoder.layer
    embedded = bound.embedding(Tokens(jnp.arange(model.arch.vocab_size)[None]))[0]
    normed, tables = layer.self_norm(embedded), layer.position["shaw"]
    q, (k, v) = layer.self_attention.query(normed), layer.self_attention.project(normed)
    k, v = jnp.vstack(k + tables["keys"][:, None]), jnp.vstack(v + tables["values"][:, None])
    counts = counts.reshape(len(ids), -1)
    scores = jnp.einsum("qhd,khd->hqk", q, k)[:, ids] * _query_factor(model, counts.sum(1))[:, None]
    weights = jax.nn.softmax(scores + jnp.log(counts))
    x = _after_attention(layer, embedded[ids], jnp.einsum("hqk,khd->qhd", weights, v))
    k, v = second.self_attention.project(second.self_norm(x))
    return x, k, v


def _after_attention(layer: Any, x: jax.Array, attended: jax.Array) -> jax.Array:
    x += layer.self_attention.out(attended)
    return x + layer.mlp(layer.mlp_norm(x))


def _near_keys(at: Int[Array, "q 1"], size: int, clip: int) -> tuple[jax.Array, jax.Array]:
    """The slots of the marks and of the digits within the clip, and which of them a query sees."""
    columns, marks = at + jnp.arange(1 - clip, clip), jnp.tile(size * jnp.arange(3), (len(at), 1))
    in_operand, in_answer = (columns > 0) & (columns < size), (columns > 0) & (columns <= at)
    slots = jnp.hstack([marks, size - columns, 2 * size - columns, 2 * size + columns])
    seen = jnp.hstack([jnp.ones_like(marks, bool), in_operand, in_operand, in_answer])
    return slots * seen, seen


def _near_share(q: jax.Array, k: Float[Array, "q k h d"], v: jax.Array, seen: jax.Array) -> _Share:
    scores = jnp.where(seen[..., None], (q[:, None] * k).sum(-1), -jnp.inf)
    return _Share(jax.nn.logsumexp(scores, 1), (jax.nn.softmax(scores, 1)[..., None] * v).sum(1))


def _far_share(
    q: jax.Array, k: jax.Array, v: jax.Array, tables: Params, later: jax.Array, seen: jax.Array
) -> _Share:
    """A far key has the last row of the tables if its position is `later`, or else the first."""
    first, last = (jnp.einsum("qhd,hd->hq", q, tables["keys"][row])[..., None] for row in (0, -1))
    scores = jnp.einsum("qhd,khd->hqk", q, k) + jnp.where(later, last, first)
    top = scores.max(-1, where=seen, initial=jnp.finfo(scores.dtype).min)
    weights = jnp.where(seen, jnp.exp(scores - top[..., None]), 0)
    total, of_later = weights.sum(-1).T[..., None], weights.sum(-1, where=later).T[..., None]
    value = jnp.einsum("hqk,khd->qhd", weights, v)
    value += (total - of_later) * tables["values"][0] + of_later * tables["values"][-1]
    return _Share(top.T + jnp.log(total[..., 0]), value / jnp.maximum(total, 1))
