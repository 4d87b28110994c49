"""A stack of layers with its positions: everything between token embeddings and logits."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from relpos_jax.core import eviction
from relpos_jax.core.cache import Cache
from relpos_jax.core.dropout import DropoutSeeds
from relpos_jax.core.positions import (
    Consecutive,
    continue_positions,
    count_positions,
    kind_of,
    reads,
)
from relpos_jax.errors import InputError, checks
from relpos_jax.layers.places import require
from relpos_jax.models import block, sequence
from relpos_jax.models.architecture import Architecture
from relpos_jax.models.block import Block, Hidden, KeyPlaces, Source
from relpos_jax.models.convolution import Convolution, InputConvolution
from relpos_jax.models.tokens import Tokens
from relpos_jax.schemes import Scheme
from relpos_jax.schemes.base import overrides
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.sight import Sight


class Memory(struct.PyTreeNode):
    """Transformer-XL's memory: each layer's inputs at the latest tokens, without gradient.

    It lies just before the new tokens, and serves any relative scheme. It keeps no padding. Of its
    segments, only the last may go on in the new tokens, and then in their first slot.

    >>> from relpos_jax import ALiBi
    >>> Memory.empty(Architecture(100, ALiBi()), batch=2, length=64).inputs[0].shape
    (2, 64, 512)
    """

    inputs: tuple[Float[Array, "b m features"], ...]
    segment_ids: Int[Array, "b m"]

    @classmethod
    def empty(cls, arch: Architecture, batch: int, length: int) -> "Memory":
        """Returns a memory of `length` tokens that are all padding."""
        checks.integer("length", length, 0)
        shape = (batch, length, arch.features)
        inputs = tuple(jnp.zeros(shape, arch.dtype) for _ in range(arch.num_layers))
        return cls(inputs, jnp.zeros((batch, length), jnp.int32))

    def advance(self, new: "Memory", padded: bool = True) -> "Memory":
        """Returns the latest tokens of both, as many as this one has.

        `padded=False` promises that `new` has no padding to drop, which saves a gather.
        """
        both = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), self, jax.lax.stop_gradient(new))
        if padded:
            order = jnp.argsort(both.segment_ids != 0, axis=1, stable=True)
            both = jax.tree.map(lambda x: x[jnp.arange(len(x))[:, None], order], both)
        return jax.tree.map(lambda x: x[:, new.segment_ids.shape[1] :], both)


class Past(struct.PyTreeNode):
    """What a stack keeps between steps of decoding."""

    caches: tuple[Cache, ...]
    tokens: Cache
    """With no heads. It has the positions as counted or given, before a scheme changes them."""

    @classmethod
    def empty(
        cls, arch: Architecture, scheme: Scheme, batch: int, capacity: int, per_step: int | None
    ) -> "Past":
        """If no step has over `per_step` tokens, a layer needs no room for what it cannot see."""
        if per_step is not None:
            checks.integer("per_step", per_step, 1)

        def room(layer: int) -> int:
            sight, _ = eviction.sight_of(scheme.for_layer(layer))
            # A scheme that says nothing of its offsets may crowd any number of keys into a window.
            if not (sight and per_step) or any(x.keeps_offsets is None for x in scheme.parts):
                return capacity
            return min(capacity, sight.room + per_step)

        rooms, head = [room(i) for i in range(arch.num_layers)], (arch.kv_heads, arch.head_dim)
        caches = tuple(Cache.empty(batch, n, *head, arch.dtype) for n in rooms)
        return cls(caches, Cache.empty(batch, max(rooms), 0, 0))

    def advance(
        self, caches: list[Any], counted: jax.Array, segment_ids: jax.Array
    ) -> tuple["Past", jax.Array]:
        """Also returns which tokens [b, n] were counted from one that had not been dropped."""
        nothing = jnp.zeros((*counted.shape, 0, 0), jnp.float32)
        new = Side(nothing, counted, jnp.arange(counted.shape[1]), segment_ids)
        tokens, _, valid = eviction.append(self.tokens, new, new, nothing, Sight(back=0), "")
        return Past(tuple(caches), tokens), valid


class Stack(nn.Module):
    arch: Architecture
    scheme: Scheme
    causal: bool

    def setup(self) -> None:
        arch, parts = self.arch, self.scheme.select().for_width(self.arch.features)
        shared = parts.select(lambda part: part.share_layers)
        self.shared = self._optional_param("position", shared.init, arch.num_heads, arch.head_dim)
        self.absolute = self._optional_param("absolute", parts.init_embedding, arch.features)
        layer = nn.remat(Block) if arch.remat else Block
        self.layer = [
            layer(arch, parts.for_layer(i), self.causal, i == 0) for i in range(arch.num_layers)
        ]
        self.embedding_norm, self.final_norm = block.norm(arch), block.norm(arch)
        if arch.conventions.convolves:
            if self.causal:
                raise InputError("A convolution reads later tokens, so a decoder cannot have one.")
            self.convolution, self.input_convolution = Convolution(arch), InputConvolution(arch)

    @nn.nowrap
    def _optional_param(
        self, name: str, init: Callable[..., dict[str, Any]], *sizes: int
    ) -> dict[str, Any]:
        """A dict of parameters that, when empty, leaves no trace in the checkpoint."""
        if not jax.eval_shape(lambda: init(jax.random.key(0), *sizes)):
            return {}
        return self.param(name, lambda key: init(key, *sizes))

    def read(self, encoded: Hidden, segment_ids: jax.Array) -> tuple[Source, ...]:
        return tuple(layer.read(encoded, segment_ids) for layer in self.layer)

    def __call__(
        self,
        embedded: Hidden,
        tokens: Tokens,
        keys: jax.Array | None = None,
        *,
        memory: Memory | None = None,
        past: Past | None = None,
        sources: tuple[Source, ...] | None = None,
    ) -> tuple[Hidden, Any]:
        """Also returns what takes the place of `memory` or `past`, if it was given either."""
        arch, scheme = self.arch, self.scheme.select()
        seeds = None if keys is None else DropoutSeeds.from_keys(keys)
        if past is not None:
            checks.array(
                "state.positions", past.tokens.positions, jnp.integer, batch=len(embedded), n=None
            )
        coordinates = tokens.positions if kind_of(tokens.positions) else None
        if coordinates is not None:
            if memory is not None or overrides(scheme, "reposition"):
                raise InputError(
                    "Real positions, and those with several axes, can be neither remembered nor "
                    "moved; leave out the memory, and any scheme that changes positions."
                )
            if not reads(scheme, coordinates):
                got = "real numbers" if kind_of(coordinates) == "real" else "several axes"
                raise InputError(
                    f"positions has {got}, which {scheme!r} does not read; give integers "
                    "[batch, length], or use a scheme that does."
                )
            tokens = tokens.replace(positions=None)
        counted = self._count(tokens, past)
        positions = scheme.reposition(counted, tokens.segments, keys)
        if arch.conventions.input_convolution:
            embedded = self.input_convolution(embedded, tokens.segments)
        x = self._place(sequence.split(embedded), positions, tokens.gate)
        for name in ("positions", "segment_ids"):
            values = getattr(tokens, name)
            if values is not None and (fits := checks.int32(name, values)[1]) is not None:
                x = checks.poison(x, fits.all(1)[:, None, None])
        x = block.drop(x.astype(arch.dtype), arch.dropout, block.fork(seeds, arch.num_layers))

        segment_ids = tokens.segment_ids if sources is None else tokens.segments
        if memory is not None:
            if tokens.positions is not None or any(p.keeps_offsets is False for p in scheme.parts):
                raise InputError("A memory needs consecutive positions, not given or random ones.")
            checks.array(
                "memory.segment_ids", memory.segment_ids, jnp.integer, batch=len(x), length=None
            )
            # To attention, the memory and the new tokens are one sequence.
            segment_ids = jnp.hstack([memory.segment_ids, tokens.segments])
            x = checks.poison(x, tokens.check_unbroken(memory.segment_ids)[:, None, None])
            positions = scheme.reposition(count_positions(segment_ids), segment_ids, keys)
        if past is not None and tokens.positions is None and tokens.segment_ids is not None:
            x = _refuse_reused_ids(x, tokens.segments, past.tokens)
        given: jax.Array | Consecutive | None = positions
        if past is None and tokens.positions is None and all(p.keeps_offsets for p in scheme.parts):
            # The fast path: within a segment, the positions have the offsets of the slots.
            rows_are_alike = tokens.segment_ids is None and positions is counted
            given = Consecutive(positions[:1] if rows_are_alike else positions)
            if tokens.segment_ids is not None and memory is None:
                x = checks.poison(x, tokens.check_unbroken()[:, None, None])

        def places(layer: int) -> KeyPlaces:
            of_layer = coordinates if reads(scheme.for_layer(layer), coordinates) else given
            return KeyPlaces(segment_ids, of_layer, tokens.edges)

        inputs, caches = [], []
        for i, layer in enumerate(self.layer):
            inputs.append(x)
            x, cache = layer(
                x,
                places(i),
                self.shared,
                None if memory is None else memory.inputs[i],
                None if past is None else past.caches[i],
                None if sources is None else sources[i],
                block.fork(seeds, i),
            )
            caches.append(cache)
            if i == 0 and arch.conventions.convolution_width:
                x = self.convolution(
                    inputs[0], x, tokens.segments, block.fork(seeds, arch.num_layers + 1)
                )
        state: Memory | Past | None = None
        if memory is not None:
            new = Memory(tuple(inputs), tokens.segments)
            state = memory.advance(new, padded=tokens.segment_ids is not None)
        if past is not None:
            state, valid = past.advance(caches, counted, tokens.segments)
            x = checks.poison(x, valid[..., None])
        return self.final_norm(x) if arch.norm == "pre" else x, state

    def _place(self, x: Hidden, positions: jax.Array, gate: jax.Array | None) -> Hidden:
        absolute = self.scheme.select().embed(self.absolute, positions, self.arch.features)
        if absolute is not None:
            x = x + (absolute if gate is None else gate[:, None, None] * absolute)
        return self.embedding_norm(x) if self.arch.conventions.embedding_norm else x

    def _count(self, tokens: Tokens, past: Past | None) -> Int[Array, "b n"]:
        if tokens.positions is not None:
            return checks.int32("positions", tokens.positions)[0]
        if tokens.segment_ids is None:
            self.scheme.check_length(tokens.ids.shape[1])
        if past is None:
            return count_positions(tokens.segments)
        return continue_positions(past.tokens.positions, past.tokens.segment_ids, tokens.segments)


def _refuse_reused_ids(x: Hidden, ids: jax.Array, past: Cache) -> Hidden:
    """A sequence that starts afresh must not attend to an earlier one with the same id."""
    is_cached = (ids[:, :, None] == past.segment_ids[:, None]).any(2)
    reused = is_cached & (ids != 0) & (ids != past.last()[0])
    return require(
        ~reused,
        x,
        "segment_ids has an id whose segment ended in an earlier step; give new documents new ids.",
    )
