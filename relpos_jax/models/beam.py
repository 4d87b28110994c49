"""Batched beam search."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from relpos_jax.errors import InputError, checks
from relpos_jax.models.stack import Past
from relpos_jax.models.tokens import Tokens, check_tokens, check_unpacked
from relpos_jax.models.transformers import EncoderDecoder
from relpos_jax.schemes.base import overrides

_BLOCK = 32


class _Search(NamedTuple):
    length: Int[Array, ""]
    past: Past
    ids: Int[Array, "b beam max_length"]
    log_probs: Float[Array, "b beam"]
    """Minus infinity for a beam that has ended or been given up."""
    best_ids: Int[Array, "b max_length"]
    best_score: Float[Array, " b"]


def beam_search(
    model: EncoderDecoder,
    variables: Mapping[str, Any],
    source: Tokens,
    *,
    bos: int,
    eos: int,
    max_length: int,
    beam_size: int = 4,
    alpha: float = 0.6,
    limits: Int[Array, " b"] | None = None,
    banned: Sequence[int] = (),
) -> tuple[Int[Array, "b max_length"], Float[Array, " b"]]:
    """Returns the best translation of each row, one sentence each, and its score.

    The score is log-probability / ((5 + length) / 6) ** alpha, with `eos` counted in the length.
    The ids leave out `bos` and are filled up with `eos`. Each step keeps the `beam_size` likeliest
    continuations, of which those that end retire; so a beam of 1 is greedy search. A row stops when
    no beam could still beat its best, or at its entry in `limits`. If nothing has ended by then, it
    returns its likeliest beam. `banned` tokens are never chosen. Works under `jit`, where a
    row of several sentences cannot raise and scores NaN.

    >>> from relpos_jax import Shaw, models
    >>> arch = models.Architecture(100, Shaw(4), features=16, num_heads=2, num_layers=1)
    >>> model, source = EncoderDecoder(arch), Tokens(jnp.array([[5, 6, 7]]))
    >>> def translate(key):
    ...     variables = model.init(key, source, source)
    ...     return beam_search(model, variables, source, bos=1, eos=2, max_length=10)
    >>> jax.eval_shape(translate, jax.random.key(0))[0].shape
    (1, 10)
    """
    if not isinstance(model, EncoderDecoder):
        raise InputError(f"model is a {type(model).__name__}; give an EncoderDecoder.")
    check_tokens("source", source)
    unpacked = check_unpacked(source)
    vocab = model.arch.vocab_size
    checks.integer("beam_size", beam_size, 1)
    checks.integer("max_length", max_length, 1)
    if np.ndim(eos):
        raise InputError(f"eos is {eos!r}; give one id. Only `generate` takes several.")
    checks.indices("bos, eos or banned", np.array([bos, eos, *banned]), vocab, "give token ids")
    if not alpha >= 0:
        raise InputError(f"alpha is {alpha!r}; give a length penalty of at least 0.")
    model.arch.of_decoder.check_length(max_length)

    batch = len(source.ids)
    rows = jnp.arange(batch)
    limit = jnp.full(batch, max_length, jnp.int32)
    if limits is not None:
        checks.array("limits", limits, jnp.integer, batch=batch)
        limit = jnp.minimum(checks.int32("limits", limits)[0], limit)
    state: Any = model.apply(variables, source, max_length, beam_size, 1, method="start")
    segment = source.segments.max(axis=1)
    segment_ids = jnp.repeat(segment, beam_size)[:, None]
    gate = None if source.gate is None else jnp.repeat(source.gate, beam_size)
    ban = np.where(np.isin(np.arange(vocab), banned), -np.inf, 0).astype(np.float32)

    def penalty(length: jax.Array) -> jax.Array:
        return ((5 + length) / 6) ** alpha

    def step(search: _Search) -> _Search:
        last = jnp.where(search.length == 0, bos, search.ids[:, :, search.length - 1])
        tokens = Tokens(last.reshape(-1, 1), segment_ids, gate=gate)
        after: Any
        logits, after = model.apply(
            variables, tokens, state.replace(past=search.past), method="step"
        )
        next_log_probs = jax.nn.log_softmax(logits).reshape(batch, beam_size, vocab) + ban
        candidates = (search.log_probs[..., None] + next_log_probs).reshape(batch, -1)
        log_probs, chosen = _best(candidates, beam_size)
        parents, token = jnp.divmod(chosen, vocab)
        ids = search.ids[rows[:, None], parents].at[:, :, search.length].set(token)
        length = search.length + 1

        ended = token == eos
        scores = log_probs / penalty(length)
        out_of_room = length >= limit
        last_resort = (
            out_of_room & (search.best_score == -jnp.inf) & ~(ended & (scores > -jnp.inf)).any(1)
        )
        # A NaN is kept, so that it reaches the caller. `argmax` finds one, and `max` may not.
        scores = jnp.where(ended | last_resort[:, None] | jnp.isnan(scores), scores, -jnp.inf)
        winner = rows, scores.argmax(1)
        better = scores[winner] > search.best_score
        best_ids = jnp.where(better[:, None], ids[winner], search.best_ids)
        best_score = jnp.maximum(scores[winner], search.best_score)

        # Log-probability only falls, so at best a beam keeps its own up to the longest length.
        log_probs = jnp.where(ended, -jnp.inf, log_probs)
        hopeful = (log_probs.max(1) / penalty(limit) > best_score) & ~out_of_room
        log_probs = jnp.where(hopeful[:, None], log_probs, -jnp.inf)

        past = after.past
        if beam_size > 1:
            order = (rows[:, None] * beam_size + parents).ravel()
            past = jax.tree.map(lambda x: x[order] if x.ndim else x, past)
        return _Search(length, past, ids, log_probs, best_ids, best_score)

    idle = (segment == 0) | (limit < 1)
    start = _Search(
        length=jnp.zeros((), jnp.int32),
        past=state.past,
        ids=jnp.full((batch, beam_size, max_length), eos, jnp.int32),
        log_probs=jnp.where((jnp.arange(beam_size) > 0) | idle[:, None], -jnp.inf, jnp.float32(0)),
        best_ids=jnp.full((batch, max_length), eos, jnp.int32),
        best_score=jnp.where(idle, jnp.float32(0), -jnp.inf),
    )
    if overrides(model.arch.of_decoder, "prepare", "derive", "token_terms"):
        # The first step may add arrays to the caches, or widen their keys.
        start = start._replace(past=jax.tree.map(jnp.zeros_like, jax.eval_shape(step, start).past))
    end = jax.lax.while_loop(lambda search: (search.log_probs > -jnp.inf).any(), step, start)
    return end.best_ids, checks.poison(end.best_score, unpacked)


def _best(scores: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` of each row, which is slow on long ones, from the blocks with the top maxima."""
    rows, length = scores.shape
    # A NaN comes first. Both `max` and `top_k` may pass over one.
    ranked = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    padded = jnp.pad(ranked, [(0, 0), (0, -length % _BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, _BLOCK)
    # In order, so that the first of equal scores still wins.
    chosen = jnp.sort(jax.lax.top_k(blocks.max(2), min(count, blocks.shape[1]))[1])
    within = jnp.take_along_axis(blocks, chosen[..., None], 1).reshape(rows, -1)
    block, place = jnp.divmod(jax.lax.top_k(within, count)[1], _BLOCK)
    places = jnp.take_along_axis(chosen, block, 1) * _BLOCK + place
    return jnp.take_along_axis(scores, places, 1), places
