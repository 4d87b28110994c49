"""Flax Linen's attention layer, under any relative position scheme."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Float, Int

from relpos_jax.errors import InputError
from relpos_jax.layers import multihead
from relpos_jax.layers.positioning import Positioning, head_dim, kv_heads
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.nope import NoPE


class MultiHeadAttention(nn.MultiHeadAttention):
    """`flax.linen.MultiHeadAttention`, with its arguments and parameters, and these besides.

    Attributes:
        position: a scheme that acts in attention. Its parameters are `position/<scheme name>`.
        num_kv_heads: groups the query heads; by default each has its own keys and values.
        borrow_position: the schemes with `share_layers` get their parameters from each call's
            `position_params`, so that several layers can use one table.
        implementation, sequence_axis: as in `attention`.

    >>> from relpos_jax import Shaw
    >>> layer = MultiHeadAttention(num_heads=2, position=Shaw(clip=4))
    >>> variables = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 10, 16)))
    >>> variables["params"]["position"]["shaw"]["keys"].shape
    (9, 1, 8)
    """

    position: Scheme = NoPE()
    num_kv_heads: int | None = None
    borrow_position: bool = False
    implementation: str = "auto"
    sequence_axis: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._positioning()  # Raises at the line that constructs the layer.
        multihead.refuse_hooks(
            attention_fn=self.attention_fn is not nn.dot_product_attention,
            qk_attn_weights_einsum_cls=self.qk_attn_weights_einsum_cls is not None,
            attn_weights_value_einsum_cls=self.attn_weights_value_einsum_cls is not None,
        )
        super().__post_init__()

    @nn.compact
    def __call__(  # type: ignore[override]
        self,
        inputs_q: Float[Array, "*batch q features"],
        inputs_k: Float[Array, "*batch k k_features"] | None = None,
        inputs_v: Float[Array, "*batch k v_features"] | None = None,
        *,
        inputs_kv: Float[Array, "*batch k k_features"] | None = None,
        mask: Array | None = None,
        deterministic: bool | None = None,
        dropout_rng: jax.Array | None = None,
        sow_weights: bool = False,
        causal: bool | None = None,
        positions: Int[Array, "*#batch q"] | None = None,
        segment_ids: Int[Array, "*#batch q"] | None = None,
        kv_positions: Int[Array, "*#batch k"] | None = None,
        kv_segment_ids: Int[Array, "*#batch k"] | None = None,
        edges: Int[Array, "*#batch q k"] | None = None,
        position_params: Params | None = None,
    ) -> Float[Array, "*batch q out_features"]:
        """The arguments up to `sow_weights` are Flax's, and the rest act as in `attention`.

        `positions` and `segment_ids` belong to `inputs_q`, and in self-attention to the keys too.
        With `decode`, a call takes any number of new tokens, and is causal unless told otherwise.
        """
        if inputs_kv is not None:
            if inputs_k is not None or inputs_v is not None:
                raise InputError("inputs_kv is given with inputs_k or inputs_v; leave it out.")
            warnings.warn("Flax deprecates inputs_kv; use inputs_k.", DeprecationWarning, 2)
            inputs_k = inputs_kv
        call = multihead.read_call(
            *(inputs_q, inputs_k, inputs_v, mask, self.decode),
            positions=(positions, kv_positions),
            segment_ids=(segment_ids, kv_segment_ids),
        )
        q, k, v = self._project(*call.inputs)

        cache = None
        if self.decode and self.has_variable("cache", "cached_key"):
            cache = self.variables["cache"]
        elif self.decode:
            # As in Flax, the first call only makes room for as many tokens as it is given.
            self._store(multihead.empty_cache(k))

        positioning = self._positioning(inputs_q.shape[-1])
        dropping = (self.dropout_rate != 0 or positioning.draws) and not nn.merge_param(
            "deterministic", self.deterministic, deterministic
        )
        if dropping and dropout_rng is None:
            dropout_rng = self.make_rng("dropout")

        x, weights, updates = multihead.attend(
            positioning,
            positioning.join(self._own_position(positioning, q.shape[-1]), position_params),
            q,
            k,
            v,
            call,
            edges=edges,
            causal=causal,
            cache=cache,
            return_weights=bool(sow_weights),
            dropout_rate=self.dropout_rate if dropping else 0.0,
            dropout_key=dropout_rng if dropping else None,
            broadcast_dropout=bool(self.broadcast_dropout),
            precision=self.precision,
        )
        self._store(updates)
        if sow_weights:
            self.sow("intermediates", "attention_weights", weights)

        sharded = functools.partial(jax.lax.dot_general, out_sharding=multihead.output_sharding(x))
        return self._dense(
            "out",
            self.out_features or inputs_q.shape[-1],
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general or sharded,
            dot_general_cls=self.out_dot_general_cls,
        )(x)

    @nn.nowrap
    def _positioning(self, features: int | None = None) -> Positioning:
        scheme = self.position if features is None else self.position.for_width(features)
        return Positioning(scheme, self.borrow_position, self.implementation, self.sequence_axis)

    @nn.nowrap
    def _dense(self, name: str, features: Any, **options: Any) -> nn.DenseGeneral:
        return nn.DenseGeneral(
            features,
            use_bias=self.use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            name=name,
            **options,
        )

    @nn.nowrap
    def _project(self, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
        of_keys = kv_heads(self.num_heads, self.num_kv_heads)
        width = head_dim("qkv_features", self.qkv_features or q.shape[-1], self.num_heads)
        dense = functools.partial(
            self._dense,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            dot_general=self.qkv_dot_general,
            dot_general_cls=self.qkv_dot_general_cls,
        )
        q = dense("query", (self.num_heads, width))(q)
        k = dense("key", (of_keys, width))(k)
        v = dense("value", (of_keys, width))(v)
        if self.normalize_qk:
            norm = functools.partial(
                nn.LayerNorm, use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype
            )
            q, k = norm(name="query_ln")(q), norm(name="key_ln")(k)
        return q, k, v

    @nn.nowrap
    def _own_position(self, positioning: Positioning, width: int) -> Params:
        if not positioning.has_params(self.num_heads, width):
            return {}
        if not self.has_variable("params", "position") and not self.is_mutable_collection("params"):
            raise InputError(
                f"The parameters lack {'/'.join((*self.path, 'position'))}, which "
                f"{self.position!r} needs; add it with rp.linen.add_position_params."
            )
        return self.param("position", positioning.init, self.num_heads, width, self.param_dtype)

    @nn.nowrap
    def _store(self, cache: Mapping[str, jax.Array]) -> None:
        for name, value in cache.items():
            self.put_variable("cache", name, value)


class MultiHeadDotProductAttention(MultiHeadAttention):
    """The same layer under Flax's other name, since Linen names a submodule after its class.

    >>> MultiHeadDotProductAttention(num_heads=2).position
    NoPE()
    """


def add_position_params(checkpoint: Params, fresh: Params) -> dict[str, Any]:
    """Returns a model's `checkpoint` with the position parameters it lacks taken from `fresh`.

    `fresh` comes from the changed model's `init`. Any other difference in names or shapes raises.

    >>> from relpos_jax import T5Bias
    >>> key, x = jax.random.key(0), jnp.ones((1, 10, 16))
    >>> checkpoint = jax.eval_shape(nn.MultiHeadAttention(2).init, key, x)
    >>> fresh = jax.eval_shape(MultiHeadAttention(2, position=T5Bias()).init, key, x)
    >>> sorted(add_position_params(checkpoint, fresh)["params"])
    ['key', 'out', 'position', 'query', 'value']
    """
    old, new = (traverse_util.flatten_dict(tree) for tree in (checkpoint, fresh))

    def describe(flat: Mapping[Any, Any], path: tuple[str, ...]) -> str:
        return f"of shape {jnp.shape(nn.unbox(flat[path]))}" if path in flat else "missing"

    for path in sorted(old.keys() | {path for path in new if "position" not in path}):
        if describe(old, path) != describe(new, path):
            raise InputError(
                f"{'/'.join(path)} is {describe(old, path)} in the checkpoint, but "
                f"{describe(new, path)} in the model; give the layers the same names and sizes."
            )
    return traverse_util.unflatten_dict(new | old)
