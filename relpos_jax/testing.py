"""The conformance tests, for a scheme of your own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.core.attention import attention
from relpos_jax.errors import InputError, checks
from relpos_jax.models import Architecture, Decoder, Encoder, Tokens
from relpos_jax.schemes import NoPE, Scheme
from relpos_jax.schemes.base import overrides, sights
from relpos_jax.schemes.per_layer import turns

__all__ = ["check_scheme"]

_VOCABULARY, _FIRST, _SECOND = 16, 7, 9
_SHORT = _FIRST + _SECOND


def check_scheme(
    scheme: Scheme, *, num_heads: int = 2, head_dim: int = 8, length: int = 700
) -> None:
    """Raises `AssertionError`, naming the property, unless `scheme` works wherever it may be used.

    It runs in small random models, with random parameters. That shows it to be consistent, but
    not that it is the formula that you meant. `length` is that of the longest input, which by
    default spans several tiles. Lower it for a scheme that has fewer positions.

    >>> check_scheme("shaw")
    Traceback (most recent call last):
    relpos_jax.errors.InputError: scheme is 'shaw'; give a scheme, such as rp.Shaw(clip=16).
    """
    if not isinstance(scheme, Scheme):
        raise InputError(f"scheme is {scheme!r}; give a scheme, such as rp.Shaw(clip=16).")
    checks.integer("length", length, _SHORT)
    for part in scheme.parts:
        if part.keeps_offsets:
            with _property(part, "the promise keeps_offsets is true"):
                _check_keeps_offsets(part)
        if part.shift_invariant and part.in_attention:
            with _property(part, "the promise shift_invariant is true"):
                _check_shift_invariant(part, num_heads, head_dim)
        if part.pairwise is not None and overrides(part, "prepare", "token_terms"):
            with _property(part, "the promise pairwise is true"):
                _check_pairwise(part, num_heads, head_dim)

    depth = len(turns(scheme))
    width = num_heads * head_dim
    sizes: dict[str, Any] = dict(features=width, num_heads=num_heads, mlp_features=width)
    with _property(scheme, "a model can be built"):
        whole = scheme if any(part.stands_alone for part in scheme.parts) else scheme + NoPE()
        arch = Architecture(_VOCABULARY, whole, num_layers=depth, implementation="dense", **sizes)
        trials = [decoder := _Trial(Decoder, arch)]
        if not any(part.needs_causal for part in scheme.parts):
            trials.append(_Trial(Encoder, arch))
    length = min(length, scheme.length_limit or length)

    with _property(scheme, "cached equals full"):
        _close(decoder.in_steps(), decoder.alone(0, _SHORT))
    for trial in trials:
        alone = trial.alone(0, _FIRST), trial.alone(_FIRST, _SHORT)
        with _property(scheme, "packed equals alone"):
            _close(trial.with_segments(1, 2), np.hstack(alone))
        with _property(scheme, "padded equals alone"):
            _close(trial.with_segments(0, 1)[:, _FIRST:], alone[1])
            _close(trial.with_segments(1, 0)[:, :_FIRST], alone[0])
        with _property(scheme, "gradients are finite"):
            dense = trial.with_gradients(length)
            assert all(np.isfinite(x).all() for x in jax.tree.leaves(dense)), "one is not"
        with _property(scheme, "the back ends agree"):
            _close(trial.with_gradients(length, implementation="blockwise"), dense, 1e-3)
    if any(part.needs_key for part in scheme.parts):
        with _property(scheme, "the back ends agree in training"):
            drawn = functools.partial(trials[-1].with_gradients, length, jax.random.key(0))
            _close(drawn(implementation="blockwise"), drawn(), 1e-3)
    with _property(scheme, "bfloat16 holds"):
        narrow = trials[-1].alone(0, length, dtype="bfloat16")
        assert (error := np.abs(narrow - dense[1]).mean(-1).max()) < 0.1, f"off by {error:.2g}"
    with _property(scheme, "the back ends agree"), contextlib.suppress(InputError):
        # The kernel refuses what it cannot do.
        _close(decoder.alone(0, _SHORT, implementation="pallas"), decoder.alone(0, _SHORT))


class _Trial:
    """A random model and a random text."""

    def __init__(self, kind: type[Decoder | Encoder], arch: Architecture) -> None:
        self._kind, self._arch = kind, arch
        self.alone = functools.cache(self._alone)
        self._variables = _disturbed(jax.jit(kind(arch).init)(jax.random.key(0), self._text(0, 1)))
        self._apply = jax.jit(self._kind(arch).apply)

    def _text(self, start: int, stop: int) -> Tokens:
        slots = np.arange(start, stop)
        ids = np.random.default_rng(0).integers(0, _VOCABULARY, stop)[None, start:]
        # With segment ids, a scheme for grids takes any length.
        return Tokens(
            jnp.asarray(ids),
            jnp.ones(ids.shape, jnp.int32),
            edges=_edges(self._arch.position, slots, slots),
        )

    def _model(self, **changes: Any) -> Decoder | Encoder:
        return self._kind(dataclasses.replace(self._arch, **changes))

    def _alone(self, start: int, stop: int, **changes: Any) -> np.ndarray:
        apply = jax.jit(self._model(**changes).apply)
        return np.asarray(apply(self._variables, self._text(start, stop)), np.float32)

    def with_segments(self, first: int, second: int) -> np.ndarray:
        ids = np.array([[first] * _FIRST + [second] * _SECOND])
        return np.asarray(
            self._apply(self._variables, self._text(0, _SHORT).replace(segment_ids=ids))
        )

    def in_steps(self) -> np.ndarray:
        model, logits = Decoder(self._arch), []
        step = jax.jit(functools.partial(model.apply, method="step"))
        state, capacity = model.start(1, _SHORT + 2), np.arange(_SHORT + 2)
        for start, stop in [(0, _FIRST), *((i, i + 1) for i in range(_FIRST, _SHORT))]:
            edges = _edges(self._arch.position, capacity[start:stop], capacity)
            new, state = step(self._variables, self._text(start, stop).replace(edges=edges), state)
            logits.append(new)
        return np.hstack(logits)

    def with_gradients(self, length: int, key: Any = None, **changes: Any) -> tuple[Any, jax.Array]:
        def loss(variables: Any, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
            out: Any = self._model(**changes).apply(variables, tokens, key)
            return jnp.sin(out).mean(-1).sum() / length**0.5, out

        return jax.jit(jax.grad(loss, has_aux=True))(self._variables, self._text(0, length))


def _check_keeps_offsets(part: Scheme) -> None:
    positions, ids = jnp.arange(_SHORT)[None], jnp.ones((1, _SHORT), jnp.int32)
    for keys in (None, jax.random.split(jax.random.key(0), 1)):
        shifts = np.asarray(part.reposition(positions, ids, keys) - positions)
        assert np.ptp(shifts) == 0, f"reposition moves one sequence's tokens by {shifts[0]}"


def _check_shift_invariant(part: Scheme, num_heads: int, head_dim: int) -> None:
    attend, slots = _attention_alone(part, num_heads, head_dim), np.arange(_SHORT)
    for shift in (3, 1000):
        _close(attend(slots, shift), attend(slots, 0))


def _check_pairwise(part: Scheme, num_heads: int, head_dim: int) -> None:
    """Hiding keys from the last query must be the same as dropping them, as a cache does."""
    attend, slots = _attention_alone(part, num_heads, head_dim), np.arange(_SHORT)
    first = max((sight.first for sight in sights(part).values()), default=2) * bool(part.pairwise)
    is_kept = (slots < first) | (slots >= _FIRST)
    _close(attend(slots[is_kept], 0)[:, -1], attend(slots, 0, is_kept)[:, -1])


def _attention_alone(part: Scheme, num_heads: int, head_dim: int) -> Callable[..., jax.Array]:
    """Returns attention among those tokens of a random text that have the given indices."""
    part = part.for_width(head_dim)
    params = _disturbed(
        jax.jit(part.init, static_argnums=(1, 2))(jax.random.key(0), num_heads, head_dim)
    )
    text = np.random.default_rng(0).standard_normal((3, 1, _SHORT, num_heads, head_dim), "f")

    def attend(indices: Any, shift: int, mask: jax.Array | None = None) -> jax.Array:
        q, k, v = jnp.asarray(text)[:, :, indices]
        options: dict[str, Any] = {"kv_inputs": v[:, :, 0], "edges": _edges(part, indices, indices)}
        options |= {"causal": part.needs_causal, "kv_positions": indices[None] + shift}
        return attention(q, k, v, part, params, mask=mask, **options)

    return jax.jit(attend)


def _edges(scheme: Scheme, queries: np.ndarray, keys: np.ndarray) -> Any:
    if not (counts := [getattr(x, "num_labels", 1) for x in scheme.parts if x.needs_edges]):
        return None
    return ((3 * queries[:, None] + keys) % min(counts))[None]


def _disturbed(params: Any) -> Any:
    """Parameters that start at zero would hide most faults."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + 0.2 * rng.standard_normal(x.shape, np.float32), params)


def _close(actual: Any, expected: Any, tolerance: float = 2e-4) -> None:
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        error = np.abs(np.asarray(x) - y).max()
        assert error <= tolerance * max(1, np.abs(y).max()), f"off by {error:.2g}"


@contextlib.contextmanager
def _property(scheme: Scheme, name: str) -> Iterator[None]:
    try:
        with jax.default_matmul_precision("highest"):
            yield
    except Exception as error:
        raise AssertionError(f"{scheme!r} fails the property '{name}': {error}") from error
