"""Greedy and sampled generation."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from relpos_jax.core.dropout import row_keys
from relpos_jax.core.positions import kind_of
from relpos_jax.errors import InputError, checks
from relpos_jax.models.tokens import Tokens, check_tokens, check_unpacked
from relpos_jax.models.transformers import Decoder, EncoderDecoder


def generate(
    model: Decoder | EncoderDecoder,
    variables: Mapping[str, Any],
    prompt: Tokens,
    *,
    max_length: int,
    eos: int | Sequence[int] | None = None,
    key: jax.Array | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    bos: int | None = None,
) -> Int[Array, "b max_length"]:
    """Returns `max_length` new tokens for each prompt, which may be padded on either side.

    It is greedy unless given a `key` (one, or one per row); then it samples at `temperature` from
    the `top_k` likeliest tokens and, of those, the fewest whose probability adds up to `top_p`.
    `eos` is one id or several. A row that has reached one is filled up with it, and generation
    stops when all have. Works under `jit`, where a row whose logits are NaN gets the id -1.

    For an encoder-decoder the prompt is the source, and the decoder starts from the token `bos`.

    >>> from relpos_jax import ALiBi, models
    >>> model = Decoder(models.Architecture(100, ALiBi(), features=16, num_heads=2, num_layers=1))
    >>> prompt = Tokens(jnp.array([[5, 6, 7]]))
    >>> def sample(key):
    ...     return generate(model, model.init(key, prompt), prompt, max_length=4, key=key)
    >>> jax.eval_shape(sample, jax.random.key(0)).shape
    (1, 4)
    """
    if not isinstance(model, Decoder | EncoderDecoder):
        raise InputError(f"model is a {type(model).__name__}; give a Decoder or an EncoderDecoder.")
    if (bos is None) == isinstance(model, EncoderDecoder):
        raise InputError(
            f"bos is {bos}. An EncoderDecoder needs it: give the id that its decoder starts from. "
            "A Decoder starts from its prompt: leave it out."
        )
    check_tokens("prompt", prompt)
    checks.integer("max_length", max_length, 1)
    if bos is not None:
        checks.indices("bos", bos, model.arch.vocab_size, "give a token id")
    ends = _end_ids(eos, model.arch.vocab_size)
    if key is None and (temperature != 1 or top_k is not None or top_p is not None):
        raise InputError("temperature, top_k and top_p are for sampling; give a random key too.")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"top_p is {top_p!r}; give more than 0, and at most 1.")
    if not temperature > 0:
        raise InputError(f"temperature is {temperature!r}; give more than 0, or no key for greedy.")
    if top_k is not None:
        checks.integer("top_k", top_k, 1)
    prompt, state = _start(model, variables, prompt, max_length, bos)
    batch, length = prompt.ids.shape
    keys = None if key is None else row_keys(key, batch)

    rows = jnp.arange(batch)
    last = jnp.where(prompt.segments != 0, jnp.arange(length), 0).max(axis=1)
    segment_ids = prompt.segments[rows, last][:, None]

    def choose(logits: jax.Array, i: jax.Array | int) -> jax.Array:
        if keys is None:
            return logits.argmax(-1).astype(jnp.int32)
        if top_k is not None and top_k < logits.shape[-1]:
            logits = jnp.where(logits >= jax.lax.top_k(logits, top_k)[0][:, -1:], logits, -jnp.inf)
        logits = logits / temperature
        if top_p is not None and top_p < 1:
            logits = _nucleus(logits, top_p)
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, i)
        return jax.vmap(jax.random.categorical)(step_keys, logits).astype(jnp.int32)

    def emit(i: Any, state: Any, ids: jax.Array, done: jax.Array, logits: jax.Array) -> Any:
        # An id or position out of range gives NaN, which argmax would turn into a real token.
        token = jnp.where(jnp.isnan(logits).any(-1), -1, choose(logits, i))
        token = jnp.where(done, ids[:, i - 1], token)
        return i + 1, state, ids.at[:, i].set(token), done | jnp.isin(token, ends)

    def step(loop: Any) -> Any:
        i, state, ids, done = loop
        tokens = Tokens(ids[:, i - 1][:, None], segment_ids, gate=prompt.gate)
        logits, state = model.apply(variables, tokens, state, method="step")
        return emit(i, state, ids, done, logits[:, 0])

    def read_prompt(model: Any) -> tuple[jax.Array, Any]:
        if type(model).step is not Decoder.step:
            logits, filled = model.step(prompt, state)
            return logits[rows, last], filled
        # All of a long prompt's logits would take more memory than the model.
        hidden, filled = model.decoder(model.embedding(prompt), prompt, past=state)
        return model.embedding.logits(hidden[rows, last]), filled

    logits, state = model.apply(variables, method=read_prompt)
    ids = jnp.full((batch, max_length), ends[0] if len(ends) else 0, jnp.int32)
    first = emit(0, state, ids, segment_ids[:, 0] == 0, logits)
    end, _, ids, _ = jax.lax.while_loop(lambda x: (x[0] < max_length) & ~x[3].all(), step, first)
    return jnp.where(jnp.arange(max_length) < end, ids, ids[:, end - 1, None])


def _nucleus(logits: jax.Array, top_p: float) -> jax.Array:
    """Keeps each token for which the likelier ones have less than `top_p` together."""
    falling = -jnp.sort(-logits.astype(jnp.float32))
    shares = jax.nn.softmax(falling)
    least = jnp.where(shares.cumsum(-1) - shares < top_p, falling, jnp.inf).min(-1, keepdims=True)
    return jnp.where(logits >= least, logits, -jnp.inf)


def _end_ids(eos: Any, vocab_size: int) -> Int[Array, " n"]:
    """Checks `eos`, which is None, an id or several, and returns it as a vector."""
    if eos is None:
        return jnp.zeros(0, jnp.int32)
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(eos))
    ends = jnp.atleast_1d(jnp.asarray(eos)) if traced else np.atleast_1d(eos)
    checks.array("eos", ends, jnp.integer, ids=None)
    checks.indices("eos", ends, vocab_size, "give a token id")
    return jnp.asarray(ends, jnp.int32)


def _start(
    model: Decoder | EncoderDecoder, variables: Any, prompt: Tokens, max_length: int, bos: Any
) -> tuple[Tokens, Any]:
    """Returns the decoder's first tokens, and its state."""
    batch, length = prompt.ids.shape
    capacity = max_length + (length - 1 if isinstance(model, Decoder) else 0)
    model.arch.of_decoder.check_length(capacity)
    if isinstance(model, Decoder):
        if kind_of(prompt.positions):
            raise InputError(
                "prompt has real positions, or several axes of them, so generate cannot tell where "
                "the new tokens lie. Call the model's `step` with the position of each."
            )
        # Given positions may keep any number of keys in sight.
        if prompt.positions is not None:
            return prompt, model.start(batch, capacity)
        return _last_sequences(prompt), model.start(batch, capacity, per_step=length)
    # An id of -1 makes a row NaN, as one with several sources must be under `jit`.
    ids = jnp.where(check_unpacked(prompt), bos, -1)[:, None]
    first = Tokens(ids, prompt.segments.max(1, keepdims=True), gate=prompt.gate)
    return first, model.apply(variables, prompt, capacity, per_step=1, method="start")


def _last_sequences(prompt: Tokens) -> Tokens:
    """Makes padding of all but the sequence that each row goes on with."""
    if prompt.segment_ids is None:
        return prompt
    ids = prompt.segments
    last = jnp.where(ids != 0, jnp.arange(ids.shape[1]), 0).max(1, keepdims=True)
    is_last = ids == jnp.take_along_axis(ids, last, 1)
    return prompt.replace(segment_ids=prompt.segment_ids * is_last)
