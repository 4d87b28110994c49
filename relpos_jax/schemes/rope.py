"""Rotary position embedding (Su et al. 2021), with the ways of stretching it."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from relpos_jax.errors import InputError, checks
from relpos_jax.schemes import angles
from relpos_jax.schemes.base import Params, Positions, Scheme
from relpos_jax.schemes.far_keys import FarKeys
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms
from relpos_jax.schemes.times import Times


@dataclasses.dataclass(frozen=True)
class RoPE(Scheme):
    """Turns pairs of channels of q and k by position * frequency. No parameters.

    The first `fraction` of each head turns. `interleaved` pairs neighbouring channels, as GPT-J
    does; otherwise the two halves are paired, as in Llama. Of those pairs, the fastest
    `proportion` turn (p-RoPE). `scaling` ("linear", "ntk", "yarn" or "llama3") stretches the
    context `factor` times; the last two also need the `train_length`. Distances beyond `clip`
    count as `clip` (ReRoPE).

    Pair m has the frequency `base` ** (-2m / width). Unlike `fraction`, `proportion` leaves the
    frequencies as they are. `beta_fast` and `beta_slow` are for YaRN, and `low_freq_factor` and
    `high_freq_factor` for Llama 3. NTK scaling is the static kind. With a clip, no other scheme in
    a sum may rotate.

    >>> x = jnp.array([1.0, 0, 0, 0]).reshape(1, 1, 1, 4)
    >>> [round(float(c), 2) for c in RoPE().rotate(x, jnp.array([[1]])).ravel()]
    [0.54, 0.0, 0.84, 0.0]
    """

    name = "rope"
    shift_invariant = True
    reads = ("real",)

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

    def __post_init__(self) -> None:
        checks.choice("scaling", self.scaling, ("none", "linear", "ntk", "yarn", "llama3"))
        checks.flags(self, "interleaved")
        checks.above("base", self.base, 1)
        for name in ("fraction", "proportion", "factor", "beta_slow", "low_freq_factor"):
            checks.above(name, getattr(self, name), 0)
        checks.above("beta_fast", self.beta_fast, self.beta_slow)
        checks.above("high_freq_factor", self.high_freq_factor, self.low_freq_factor)
        for name in ("fraction", "proportion"):
            if (share := getattr(self, name)) > 1:
                raise InputError(f"{name} is {share!r}; give a number above 0, at most 1.")
        if self.clip is not None:
            checks.integer("clip", self.clip, 1)
        if self.factor < 1:
            raise InputError(f"factor is {self.factor!r}; give a number of at least 1.")
        if self.scaling == "none" and self.factor != 1:
            raise InputError(f"factor is {self.factor!r}, but scaling is 'none'; choose a scaling.")
        if name := {"yarn": "YaRN", "llama3": "Llama 3"}.get(self.scaling, ""):
            checks.integer(f"{name}'s train_length", self.train_length, 1)

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Returns the angle per position of each pair of channels."""
        width = int(head_dim * self.fraction)
        if width % 2 or not width:
            raise InputError(
                f"RoPE turns pairs of channels, but fraction {self.fraction} of head_dim "
                f"{head_dim} is {width}; change either to get an even number."
            )
        plain = angles.frequencies(width, self.base)
        plain[int(self.proportion * width / 2) :] = 0
        if self.scaling == "ntk":
            # The same as raising the base to base * factor^(width / (width - 2)).
            return plain / self.factor ** np.linspace(0, 1, len(plain))
        stretched = self._yarn_ramp(width) if self.scaling == "yarn" else 1.0
        if self.scaling == "llama3":
            turns = self.train_length * plain / (2 * np.pi)
            stretched = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
        return plain * (1 - stretched + stretched / self.factor)

    def _yarn_ramp(self, width: int) -> np.ndarray:
        """0 for pairs that turn often within the training length, 1 for those that hardly do."""
        assert self.train_length is not None
        fast, slow = (
            width / 2 * math.log(self.train_length / (2 * math.pi * turns), self.base)
            for turns in (self.beta_fast, self.beta_slow)
        )
        low, high = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
        return np.clip((np.arange(width // 2) - low) / (high - low or 0.001), 0, 1)

    def rotate(self, x: jax.Array, positions: Positions | Times) -> jax.Array:
        frequencies = self.frequencies(x.shape[-1])
        sin, cos = angles.sin_cos(jax.tree.map(lambda p: p[:, :, None], positions), frequencies)
        turning, rest = jnp.split(x, [2 * len(frequencies)], axis=-1)
        pair_axis = -1 if self.interleaved else -2
        pairs = turning.reshape(*x.shape[:-1], *((-1, 2) if self.interleaved else (2, -1)))
        a, b = jnp.unstack(pairs, axis=pair_axis)
        turned = jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=pair_axis)
        if self.scaling == "yarn":
            turned *= 0.1 * math.log(self.factor) + 1
        return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), rest], axis=-1)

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
