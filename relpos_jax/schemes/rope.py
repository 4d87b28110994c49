"""Rotary position embedding (Su et al. 2021)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.errors import InputError, checks
from relpos_jax.schemes import angles, scalings
from relpos_jax.schemes.base import Params, Positions, Scheme
from relpos_jax.schemes.far_keys import FarKeys
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms
from relpos_jax.schemes.times import Times

_BY_PAIR = ("pair_axes", "pair_frequencies", "short_factor", "long_factor")


@dataclasses.dataclass(frozen=True)
class RoPE(Scheme):
    """Turns pair m of the channels of q and k by position * base ** (-2m / width). No parameters.

    Attributes:
        interleaved: Pairs neighbouring channels, as GPT-J does, and not the two halves.
        fraction, last: The share of each head that turns, which is that width. It is the first
            channels, or the `last`, as in DeepSeek.
        proportion: Of those pairs, the share that is not stopped, fastest first (p-RoPE).
        scaling, factor: "linear", "ntk" (the static kind), "yarn", "llama3" or "longrope" stretch
            the context `factor` times. "hope" stops the pairs that make less than a whole turn.
        train_length: The length that "yarn", "llama3", "longrope" and "hope" go by.
        beta_fast, beta_slow, truncate: The turns within that length between which YaRN's ramp
            lies, and whether its ends are rounded to whole pairs.
        low_freq_factor, high_freq_factor: The same turns, for Llama 3.
        attention_factor: Multiplies the channels that turn, in place of YaRN's or LongRoPE's own.
        short_factor, long_factor, long: LongRoPE divides each pair's frequency by an entry of the
            first, and then refuses positions from `train_length` on; or if `long`, of the second.
        clip: Distances beyond it count as it (ReRoPE). No other scheme in a sum may then rotate.
        pair_axes: The axis of the positions [batch, n, axes] that each pair reads. Positions
            [batch, n] stand for the same number on every axis.
        pair_frequencies: Each pair's angle per position, in place of the powers of `base`.

    >>> x = jnp.array([1.0, 0, 0, 0]).reshape(1, 1, 1, 4)
    >>> [round(float(c), 2) for c in RoPE().rotate(x, jnp.array([[1]])).ravel()]
    [0.54, 0.0, 0.84, 0.0]
    """

    name = "rope"
    pairwise = True

    base: float = 10000.0
    interleaved: bool = False
    _: dataclasses.KW_ONLY
    fraction: float = 1.0
    scaling: str = "none"
    factor: float = 1.0
    train_length: int | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    proportion: float = 1.0
    clip: int | None = None
    last: bool = False
    truncate: bool = True
    attention_factor: float | None = None
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    long: bool = False
    pair_axes: tuple[int, ...] = ()
    pair_frequencies: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for name in _BY_PAIR:
            if (values := np.asarray(getattr(self, name), object)).ndim != 1:
                raise InputError(f"{name} is {getattr(self, name)!r}; give a number for each pair.")
            object.__setattr__(self, name, tuple(values))
        checks.flags(self, "interleaved", "last", "truncate", "long")
        checks.above("base", self.base, 1)
        for name in ("fraction", "proportion"):
            checks.above(name, share := getattr(self, name), 0)
            if share > 1:
                raise InputError(f"{name} is {share!r}; give a number above 0, at most 1.")
        for axis in self.pair_axes:
            checks.integer("an entry of pair_axes", axis, 0)
        for frequency in self.pair_frequencies:
            checks.above("an entry of pair_frequencies", frequency, -np.inf)
        if self.clip is not None:
            checks.integer("clip", self.clip, 1)
            if self.pair_axes:
                raise InputError("A clip is for distances on one axis; leave it or pair_axes out.")
        scalings.check(self)

    @classmethod
    def multimodal(cls, sections: Sequence[int], cycle: bool = False, **options: Any) -> "RoPE":
        """M-RoPE, in which axis a of the positions turns `sections[a]` pairs.

        They lie in blocks, as in Qwen2-VL. With `cycle` the axes take turns, and the first gets
        the places of any that has run out, as in Qwen3-VL.

        >>> RoPE.multimodal((4, 2, 2), cycle=True).pair_axes
        (0, 1, 2, 0, 1, 2, 0, 0)
        """
        for count in sections:
            checks.integer("an entry of sections", count, 1)
        axes = np.repeat(np.arange(len(sections)), sections)
        if cycle:
            rounds, axes = np.divmod(np.arange(len(axes)), len(sections))
            axes = np.where(rounds < np.take(sections, axes), axes, 0)
        return cls(pair_axes=tuple(axes.tolist()), **options)

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("real", "axes") if self.pair_axes else ("real",)

    @property
    def num_positions(self) -> int | None:
        return self.train_length if self.short_factor and not self.long else None

    @property
    def shift_invariant(self) -> bool:  # type: ignore[override]
        return self.num_positions is None

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Returns the angle per position of each pair of channels."""
        width = int(head_dim * self.fraction)
        if width % 2 or not width:
            raise InputError(
                f"RoPE turns pairs of channels, but fraction {self.fraction} of head_dim "
                f"{head_dim} is {width}; change either to get an even number."
            )
        for name in _BY_PAIR:
            if (count := len(getattr(self, name))) not in (0, width // 2):
                raise InputError(
                    f"{name} has {count} entries; give {width // 2}, one for each pair."
                )
        plain = np.array(self.pair_frequencies or angles.frequencies(width, self.base), float)
        plain[int(self.proportion * width / 2) :] = 0
        return scalings.SCALINGS[self.scaling](self, plain)

    def rotate(self, x: jax.Array, positions: Positions | Times) -> jax.Array:
        frequencies = self.frequencies(x.shape[-1])
        sin, cos = (wave[:, :, None] for wave in self._sin_cos(positions, frequencies))
        start = x.shape[-1] - 2 * len(frequencies) if self.last else 0
        before, turning, after = jnp.split(x, [start, start + 2 * len(frequencies)], axis=-1)
        pair_axis = -1 if self.interleaved else -2
        pairs = turning.reshape(*x.shape[:-1], *((-1, 2) if self.interleaved else (2, -1)))
        # (a, b) becomes (a cos - b sin, b cos + a sin). Stacking a's and b's results is slower.
        own, other = jnp.stack([cos, cos], pair_axis), jnp.stack([-sin, sin], pair_axis)
        turned = pairs * own + jnp.flip(pairs, pair_axis) * other
        turned = (scalings.gain(self) * turned).reshape(turning.shape).astype(x.dtype)
        return jnp.concatenate([before, turned, after], axis=-1)

    def _sin_cos(self, positions: Any, frequencies: np.ndarray) -> tuple[jax.Array, jax.Array]:
        sin, cos = angles.sin_cos(positions, frequencies)
        if self.num_positions:
            whole, remedy = getattr(positions, "whole", positions), "give RoPE long=True"
            fits = checks.within("positions", whole, -(2**31), self.num_positions - 1, remedy)
            cos = checks.poison(cos, fits[..., None])
        if len(positions.shape) == 2:
            return sin, cos
        if (axes := max(self.pair_axes, default=-1) + 1) != positions.shape[2]:
            raise InputError(f"positions has {positions.shape[2]} axes, but pair_axes has {axes}.")
        own = ..., np.array(self.pair_axes), np.arange(len(frequencies))
        return sin[own], cos[own]

    @property
    def _undoes_rotation(self) -> bool:
        """Far keys have its rotation alone, so a sum may have no other."""
        return self.clip is not None

    def derive(self, params: Params, vectors: jax.Array, inputs: Any) -> jax.Array | None:
        return vectors if self.clip else None

    def token_terms(self, params: Params, queries: Side, keys: Side, scale: float) -> Terms:
        terms = super().token_terms(params, queries, keys, scale)
        if self.clip is None:
            return terms
        at = functools.partial(jnp.full, (1, 1))
        to_left, to_right = (self.rotate(queries.content, at(x)) for x in (self.clip, -self.clip))
        unturned, positions = self.rotate(keys.derived, at(0)), (queries.positions, keys.positions)
        return terms + Terms(product=FarKeys(self.clip, to_left, to_right, unturned, positions))
