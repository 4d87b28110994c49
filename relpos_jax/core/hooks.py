"""Asking each part of a scheme about the tokens, and joining the answers."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.core.inputs import Pairs
from relpos_jax.core.positions import reads
from relpos_jax.errors import InputError
from relpos_jax.schemes.base import Params, Scheme, Sum, overrides
from relpos_jax.schemes.pair_score import PairScore
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.terms import Terms


@dataclasses.dataclass(frozen=True)
class Hooks:
    """A scheme with its parameters, for one call."""

    scheme: Scheme
    params: Params
    heads: int
    scale: Any

    @property
    def goes_by_offsets(self) -> bool:
        """Whether a shift changes nothing. Two rotations that each keep that promise may clash."""
        return all(part.shift_invariant for part in self.scheme.parts) and len(self._preparing) < 2

    def prepare(self, queries: Side, keys: Side, cached: bool) -> tuple[jax.Array, Side, Side]:
        """Returns the prepared q, the queries as they were, and the prepared keys."""
        queries, keys = self._derive(queries), self._derive(keys)
        alone = {
            part.name: _prepared([(part, params)], queries, keys)[1]
            for part, params in self._parts()
            if overrides(part, "token_terms")
            and self._preparing not in ([], [part])
            and (not cached or self._reads_keys(part, params, queries, keys))
        }
        q, k = _prepared(list(self._parts()), self._biased(queries), keys)
        return q, queries, keys.replace(vectors=k, alone=alone)

    def terms(self, queries: Side, keys: Side) -> dict[Scheme, Terms]:
        return {part: self._terms(part, params, queries, keys) for part, params in self._parts()}

    def query_factor(self, pairs: Pairs) -> Float[Array, "#b q #h 1"] | None:
        if not overrides(self.scheme, "query_factor"):
            return None
        seen = pairs.count_seen()
        factors = [part.query_factor(params, seen) for part, params in self._parts()]
        return math.prod(
            (x[..., None] for x in factors if x is not None), start=jnp.ones((), jnp.float32)
        )

    def multiply(self, q: jax.Array, factor: jax.Array, queries: Side) -> tuple[jax.Array, Side]:
        """Multiplies the prepared q, but for the share of any query bias, and the plain queries."""
        plain = queries.replace(vectors=queries.vectors * factor)
        if self._query_bias is None:
            return plain.vectors if q is queries.vectors else q * factor, plain
        return q + (factor - 1) * _prepared(list(self._parts()), queries, queries)[0], plain

    def _parts(self) -> Iterator[tuple[Scheme, Params]]:
        is_sum = isinstance(self.scheme, Sum)
        for part in self.scheme.parts:
            yield part, self.params.get(part.name, {}) if is_sum else self.params

    @property
    def _preparing(self) -> list[Scheme]:
        return [part for part in self.scheme.parts if overrides(part, "prepare", "rotate")]

    @functools.cached_property
    def _query_bias(self) -> jax.Array | None:
        return self.scheme.terms(self.params, self.heads, self.scale).query_bias

    def _biased(self, queries: Side) -> Side:
        bias = self._query_bias
        return queries if bias is None else queries.replace(vectors=queries.vectors + bias)

    def _derive(self, side: Side) -> Side:
        found = {x.name: x.derive(params, side.vectors, side.inputs) for x, params in self._parts()}
        return side.replace(derived={name: x for name, x in found.items() if x is not None})

    def _terms(self, part: Scheme, params: Params, queries: Side, keys: Side) -> Terms:
        q, k = self.scale * queries.vectors, keys.alone.get(part.name, keys.vectors)
        content = q if self._query_bias is None else self.scale * self._biased(queries).vectors
        terms = part.token_terms(
            params,
            _for_part(queries, part, vectors=q, content=content, inputs=None),
            _for_part(keys, part, vectors=k, content=k, inputs=None),
            self.scale,
        )
        if terms.query_bias is not None and self._query_bias is None:
            raise InputError(f"The query bias of {part!r} must come from its `terms`.")
        i, j = queries.positions[..., None], keys.positions[..., None]
        scores = (PairScore.of(_score, (q, i), j, score) for score in terms.scores)
        return terms.replace(scores=(), pair_scores=(*scores, *terms.pair_scores))

    def _reads_keys(self, part: Scheme, params: Params, queries: Side, keys: Side) -> bool:
        """Most terms never read the keys' vectors, and a cache then need not hold them twice."""

        def terms(k: jax.Array) -> Terms:
            return self._terms(part, params, queries, keys.replace(vectors=k))

        program = jax.make_jaxpr(terms)(_prepared([(part, params)], queries, keys)[1]).jaxpr
        used = [*program.outvars, *(x for step in program.eqns for x in step.invars)]
        return any(x is program.invars[0] for x in used)


def _prepared(
    parts: list[tuple[Scheme, Params]], queries: Side, keys: Side
) -> tuple[jax.Array, jax.Array]:
    """The parts act in turn, in the order of the sum."""
    q, k = queries.vectors, keys.vectors
    for part, params in parts:
        if not overrides(part, "prepare", "rotate"):
            continue
        sides = _for_part(queries, part, vectors=q), _for_part(keys, part, vectors=k)
        new_q, new_k = part.prepare(params, *sides)
        if (new_q.shape, new_k.shape[:3]) != ((*q.shape[:3], new_k.shape[3]), k.shape[:3]):
            raise InputError(
                f"{part!r} prepares q {q.shape} and k {k.shape} as {new_q.shape} and "
                f"{new_k.shape}; it may change only their last axes, and both alike."
            )
        q, k = new_q, new_k
    return q, k


def _for_part(side: Side, part: Scheme, **fields: Any) -> Side:
    """What one part of a scheme knows of a side."""
    at = side.coordinates if reads(part, side.coordinates) else side.positions
    ids = jnp.ones_like(side.slots)[None] if side.segment_ids is None else side.segment_ids
    keys = side.random_keys if part.needs_key else None
    if keys is not None:
        keys = jax.vmap(jax.random.fold_in, (0, None))(keys, zlib.crc32(part.name.encode()))
    return side.replace(
        positions=jax.tree.map(jnp.asarray, at),
        counts=jnp.asarray(side.positions),
        segment_ids=jnp.asarray(ids),
        derived=side.derived.get(part.name),
        random_keys=keys,
        **fields,
    )


def _score(of_query: tuple[jax.Array, jax.Array], j: jax.Array, score: Any) -> jax.Array:
    """One of `Terms.scores`, as a pair score."""
    q, i = of_query
    return score(q[:, :, :, 0], i[:, 0, :, 0], j[:, 0, 0])
