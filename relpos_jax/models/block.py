"""One Transformer layer, the same in encoders and decoders."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from relpos_jax.core.cache import Cache
from relpos_jax.core.dropout import DropoutSeeds
from relpos_jax.core.positions import Consecutive
from relpos_jax.layers.positioning import Positioning
from relpos_jax.models import sequence
from relpos_jax.models.architecture import ACTIVATIONS, Architecture
from relpos_jax.models.linear import Linear
from relpos_jax.schemes import NoPE, Scheme
from relpos_jax.schemes.base import Params

Hidden = Float[Array, "b n features"]


class KeyPlaces(struct.PyTreeNode):
    """What all self-attention layers of a stack know about the keys; the queries are the last."""

    segment_ids: jax.Array | None
    positions: jax.Array | Consecutive | None
    edges: jax.Array | None


class Source(struct.PyTreeNode):
    """The encoder's output, projected for one layer's cross-attention."""

    keys: Float[Array, "b k h d"]
    values: Float[Array, "b k h d"]
    segment_ids: jax.Array


def dense(
    arch: Architecture, *features: int, num_axes: int = 1, bias: bool | None = None
) -> Linear:
    return Linear(features, num_axes, arch.biases if bias is None else bias, arch.dtype)


def norm(arch: Architecture) -> nn.Module:
    if arch.conventions.norm_from_zero:
        return _NormFromZero(arch)
    return _plain_norm(arch, dtype=arch.dtype)


def _plain_norm(arch: Architecture, **options: Any) -> nn.Module:
    options["epsilon"] = arch.conventions.norm_epsilon
    if arch.rms_norm:
        return nn.RMSNorm(**options)
    return nn.LayerNorm(use_bias=arch.conventions.norm_bias, **options)


class _NormFromZero(nn.Module):
    """The 1 is added here, in float32, since a scale in bfloat16 would lose digits by it."""

    arch: Architecture

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.zeros, x.shape[-1:], jnp.float32)
        x = _plain_norm(self.arch, use_scale=False, dtype=jnp.float32)(x)
        return (x * (1 + scale.astype(jnp.float32))).astype(self.arch.dtype)


def fork(seeds: DropoutSeeds | None, index: int) -> DropoutSeeds | None:
    return None if seeds is None else seeds.fork(index)


def drop(x: jax.Array, rate: float, seeds: DropoutSeeds | None) -> jax.Array:
    return x if seeds is None else seeds.drop(x, rate)


def _positioning(scheme: Scheme, implementation: str) -> Positioning:
    """The stack lends whatever can be shared, and itself applies what acts on the input."""
    scheme = scheme.select(lambda part: part.in_attention)
    borrow = any(part.share_layers for part in scheme.parts)
    return Positioning(scheme, borrow, implementation, sequence.axis())


class Attention(nn.Module):
    """The projections around `attention`. Sows its weights if "intermediates" is mutable."""

    arch: Architecture

    def setup(self) -> None:
        arch, conventions = self.arch, self.arch.conventions
        self.query = dense(arch, arch.num_heads, arch.head_dim, bias=conventions.qkv_bias)
        self.key = dense(arch, arch.kv_heads, arch.head_dim, bias=conventions.qkv_bias)
        self.value = dense(arch, arch.kv_heads, arch.head_dim, bias=conventions.qkv_bias)
        self.out = dense(arch, arch.features, num_axes=2, bias=conventions.out_bias)
        self.query_norm, self.key_norm = (
            norm(arch) if arch.query_key_norm else jnp.asarray for _ in range(2)
        )

    def project(self, x: Hidden) -> tuple[jax.Array, jax.Array]:
        return self.key_norm(self.key(x)), self.value(x)

    def __call__(
        self,
        x: Hidden,
        k: jax.Array,
        v: jax.Array,
        seeds: DropoutSeeds | None,
        scheme: Scheme,
        params: Params,
        **options: Any,
    ) -> tuple[Hidden, Cache | None]:
        sow = self.is_mutable_collection("intermediates") and not self.is_initializing()
        implementation = "dense" if sow else self.arch.implementation
        if (
            implementation.startswith(("pallas", "cudnn", "splash"))
            and options.get("cache") is not None
        ):
            implementation = "auto"  # As documented: the kernel trains, and cannot decode.
        out, weights, cache = _positioning(scheme, implementation).attend(
            params,
            self.query_norm(self.query(x)),
            k,
            v,
            scale=self.arch.attention_scale,
            dropout_rate=0.0 if seeds is None else self.arch.attention_dropout,
            dropout_key=seeds,
            return_weights=sow,
            **options,
        )
        if sow:
            self.sow("intermediates", "attention_weights", weights)
        return self.out(out), cache


class Block(nn.Module):
    arch: Architecture
    scheme: Scheme
    causal: bool
    first: bool = False

    def setup(self) -> None:
        arch, sizes = self.arch, (self.arch.num_heads, self.arch.head_dim)
        self.positioning = _positioning(self.scheme, arch.implementation)
        self.position = (
            self.param("position", self.positioning.init, *sizes, jnp.float32)
            if self.positioning.has_params(*sizes)
            else {}
        )
        self.self_attention = Attention(arch)
        self.self_norm = (
            norm(arch) if arch.conventions.first_norm or not self.first else jnp.asarray
        )
        self.self_out_norm, self.mlp_out_norm = (
            norm(arch) if arch.conventions.sublayer_norms else jnp.asarray for _ in range(2)
        )
        self.cross_attention, self.cross_norm = Attention(arch), norm(arch)
        self.mlp_in, self.mlp_out = dense(arch, arch.mlp_features), dense(arch, arch.features)
        self.mlp_linear, self.mlp_norm = dense(arch, arch.mlp_features), norm(arch)

    def read(self, encoded: Hidden, segment_ids: jax.Array) -> Source:
        return Source(*self.cross_attention.project(encoded), segment_ids)

    def __call__(
        self,
        x: Hidden,
        places: KeyPlaces,
        shared: dict[str, Any],
        memory: Hidden | None,
        cache: Cache | None,
        source: Source | None,
        seeds: DropoutSeeds | None,
    ) -> tuple[Hidden, Cache | None]:
        """`shared` holds the position parameters that the stack lends to all its layers."""
        arch, length = self.arch, x.shape[1]
        pre = arch.norm == "pre"

        def enter(layer_norm: Any, x: Hidden) -> Hidden:
            return layer_norm(x) if pre else x

        def leave(layer_norm: Any, x: Hidden, y: Hidden, site: int) -> Hidden:
            x = sequence.split(x + drop(y, arch.dropout, fork(seeds, site)))
            return x if pre else layer_norm(x)

        seen = x if memory is None else jnp.concatenate([sequence.split(memory), x], axis=1)
        seen = enter(self.self_norm, sequence.split(seen))
        lent = {name: shared.get(name, {}) for name in self.positioning.borrowed}
        y, cache = self.self_attention(
            seen[:, -length:],
            *self.self_attention.project(seen),
            fork(seeds, 0),
            self.scheme,
            self.positioning.join(self.position, lent or None),
            kv_inputs=seen,
            causal=self.causal,
            kv_positions=places.positions,
            kv_segment_ids=places.segment_ids,
            edges=places.edges,
            cache=cache,
        )
        before, x = x, leave(self.self_norm, x, self.self_out_norm(y), 1)

        if source is not None:
            # The beams of a sentence are rows of x but share one source: make them its queries.
            rows = len(source.keys)
            assert places.segment_ids is not None
            y, _ = self.cross_attention(
                enter(self.cross_norm, x).reshape(rows, -1, arch.features),
                source.keys,
                source.values,
                fork(seeds, 2),
                NoPE(),
                {},
                q_segment_ids=places.segment_ids.reshape(rows, -1),
                kv_segment_ids=source.segment_ids,
            )
            x = leave(self.cross_norm, x, y.reshape(x.shape), 3)

        y = self.mlp(enter(self.mlp_norm, before if arch.conventions.parallel_mlp else x))
        return leave(self.mlp_norm, x, self.mlp_out_norm(y), 4), cache

    def mlp(self, x: Hidden) -> Hidden:
        """The feed-forward layer, without its norm."""
        y = ACTIVATIONS[self.arch.activation](self.mlp_in(x))
        return self.mlp_out(y * self.mlp_linear(x) if self.arch.gated_mlp else y)
