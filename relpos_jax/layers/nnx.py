"""Flax NNX's attention layer, under any relative position scheme."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from relpos_jax.errors import InputError
from relpos_jax.layers import masks, multihead
from relpos_jax.layers.positioning import Positioning
from relpos_jax.schemes.base import Params, Scheme
from relpos_jax.schemes.nope import NoPE


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention`, with its arguments and parameters, and these besides.

    Args:
        position: a scheme that acts in attention. Its parameters are `position[<scheme name>]`.
        borrow_position: the schemes with `share_layers` get their parameters from each call's
            `position_params`, so that several layers can use one table.
        implementation, sequence_axis: as in `attention`.

    A call takes Flax's arguments, and those that the Linen layer adds.

    >>> from relpos_jax import Shaw
    >>> layer = nnx.eval_shape(
    ...     lambda: MultiHeadAttention(2, 16, position=Shaw(clip=4), rngs=nnx.Rngs(0))
    ... )
    >>> layer.position["shaw"]["keys"].shape
    (9, 1, 8)
    """

    def __init__(
        self,
        *args: Any,
        position: Scheme = NoPE(),  # noqa: B008
        borrow_position: bool = False,
        implementation: str = "auto",
        sequence_axis: str | None = None,
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        positioning = Positioning(position, borrow_position, implementation, sequence_axis)
        super().__init__(*args, rngs=rngs, **kwargs)
        scheme = position.for_width(self.in_features)
        self._positioning = dataclasses.replace(positioning, scheme=scheme)
        multihead.refuse_hooks(attention_fn=self.attention_fn is not nnx.dot_product_attention)
        tables, sizes = {}, (self.num_heads, self.head_dim)
        # Without tables no key is drawn, so that a seed gives the model that it gives in Flax.
        if self._positioning.has_params(*sizes):
            tables = self._positioning.init(rngs.params(), *sizes, self.param_dtype)
        self.position = nnx.data(jax.tree.map(nnx.Param, tables))
        self.cached_positions = nnx.data(None)
        self.cached_segment_ids = nnx.data(None)
        self.cached_dropped = nnx.data(None)
        self.cached_for_scheme: Any = nnx.data(None)

    def __call__(
        self,
        inputs_q: Float[Array, "*batch q features"],
        inputs_k: Float[Array, "*batch k kv_features"] | None = None,
        inputs_v: Float[Array, "*batch k kv_features"] | None = None,
        *,
        mask: Array | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool = False,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: Int[Array, "*#batch q"] | None = None,
        causal: bool | None = None,
        positions: Int[Array, "*#batch q"] | None = None,
        segment_ids: Int[Array, "*#batch q"] | None = None,
        kv_positions: Int[Array, "*#batch k"] | None = None,
        kv_segment_ids: Int[Array, "*#batch k"] | None = None,
        edges: Int[Array, "*#batch q k"] | None = None,
        position_params: Params | None = None,
    ) -> Float[Array, "*batch q out_features"]:
        """The arguments up to `input_positions` are Flax's, and the rest act as in `attention`.

        `positions` and `segment_ids` belong to `inputs_q`, and in self-attention to the keys too.
        With `decode`, a call takes any number of new tokens, and is causal unless told otherwise.
        `input_positions` is the newer Flax's name for `positions`.
        """
        if input_positions is not None:
            if positions is not None:
                raise InputError("input_positions is another name for positions; give only one.")
            positions = input_positions
        decode = self._flag("decode", decode)
        call = multihead.read_call(
            *(inputs_q, inputs_k, inputs_v, mask, decode),
            positions=(positions, kv_positions),
            segment_ids=(segment_ids, kv_segment_ids),
        )
        inputs_q, inputs_k, inputs_v = call.inputs
        if inputs_q.shape[-1] != self.in_features:
            raise InputError(
                f"inputs_q has {inputs_q.shape[-1]} features; give in_features, {self.in_features}."
            )
        q = self.query(inputs_q, out_sharding=qkv_sharding)
        k = self.key(inputs_k, out_sharding=qkv_sharding)
        v = self.value(inputs_v, out_sharding=qkv_sharding)
        if self.query_ln is not None and self.key_ln is not None:
            q, k = self.query_ln(q), self.key_ln(k)

        if is_causal and causal is False:
            raise InputError("is_causal is True, but causal is False; give only one.")
        if is_causal and q.shape[-3] != k.shape[-3]:
            mask, per_token = masks.align_first_slots(
                q.shape[-3], k.shape[-3], call.mask, call.per_token
            )
            call = call._replace(mask=mask, per_token=per_token)
        elif is_causal:
            causal = True

        draws = self.dropout_rate != 0 or self._positioning.draws
        dropping = draws and not self._flag("deterministic", deterministic)
        x, weights, updates = multihead.attend(
            self._positioning,
            self._positioning.join(_values(self.position), _values(position_params)),
            q,
            k,
            v,
            call,
            edges=edges,
            causal=causal,
            cache=self._cache() if decode else None,
            return_weights=bool(sow_weights),
            dropout_rate=self.dropout_rate if dropping else 0.0,
            dropout_key=self._dropout_key(rngs) if dropping else None,
            broadcast_dropout=bool(self.broadcast_dropout),
            precision=self.precision,
        )
        for name, value in updates.items():
            if (variable := getattr(self, name)) is None:
                setattr(self, name, nnx.Cache(value))
            else:
                variable.set_value(value)
        if sow_weights:
            self.sow(nnx.Intermediate, "attention_weights", weights)
        if out_sharding is None:
            out_sharding = multihead.output_sharding(x)
        return self.out(x, out_sharding=out_sharding)

    def init_cache(self, input_shape: Sequence[int], dtype: Any = jnp.float32) -> None:
        """Makes an empty cache for inputs of up to `input_shape`, [batch..., length, features]."""
        keys = jnp.zeros((*input_shape[:-1], self.num_kv_heads, self.head_dim), dtype)
        for name, value in multihead.empty_cache(keys).items():
            setattr(self, name, nnx.Cache(value))
        self.cached_for_scheme = nnx.data(None)

    def set_view(
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """What `nnx.view` calls.

        Args:
          deterministic: turns dropout off.
          decode: uses the cache.
          batch_size: with max_length, makes an empty cache.
          max_length: the tokens that the new cache has room for.
        """
        super().set_view(deterministic, decode)
        if batch_size is not None and max_length is not None:
            batch = (batch_size,) if isinstance(batch_size, int) else batch_size
            self.init_cache((*batch, max_length, self.in_features), self.dtype or jnp.float32)
        elif batch_size is not None or max_length is not None:
            raise InputError("Only one of batch_size and max_length is given; a cache needs both.")

    def _flag(self, name: str, of_call: bool | None) -> bool:
        value = getattr(self, name) if of_call is None else of_call
        if value is None:
            raise InputError(f"{name} is not set; give it to the constructor or to the call.")
        return value

    def _cache(self) -> dict[str, jax.Array]:
        if self.cached_key is None:
            raise InputError("decode is True, but there is no cache; call init_cache first.")
        variables = {name: getattr(self, name) for name in (*multihead.CACHE, multihead.KEPT)}
        return {name: x.get_value() for name, x in variables.items() if x is not None}

    def _dropout_key(self, rngs: nnx.Rngs | nnx.RngStream | None) -> jax.Array:
        stream = self.rngs if rngs is None else rngs.dropout if isinstance(rngs, nnx.Rngs) else rngs
        if stream is None:
            raise InputError("Dropout needs `rngs` in the call, since the layer keeps none.")
        return stream()


def _values(tree: Any) -> Any:
    """Takes the arrays out of any variables."""

    def is_variable(x: Any) -> bool:
        return isinstance(x, nnx.Variable)

    return jax.tree.map(lambda x: x[...] if is_variable(x) else x, tree, is_leaf=is_variable)
