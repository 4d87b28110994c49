"""The sizes and options of a Transformer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from relpos_jax.core.backends import IMPLEMENTATIONS
from relpos_jax.errors import InputError, checks
from relpos_jax.layers import positioning
from relpos_jax.models.conventions import Conventions
from relpos_jax.schemes import Scheme
from relpos_jax.schemes.per_layer import turns

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "tanh": jax.nn.tanh,
}

ADJUSTABLE = ("dropout", "attention_dropout", "dtype", "remat", "implementation")
"""The options that leave the weights' meaning alone."""


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The defaults are the base model of Vaswani et al. 2017, but pre-norm.

    Attributes:
        vocab_size: How many token ids there are.
        position: The scheme.
        conventions: The finer details, in which published families of models differ.
        decoder_position: The scheme of an encoder-decoder's decoder, if it has its own.
        features, mlp_features: The widths of the model and of its feed-forward layers.
        num_heads: Heads of the queries.
        num_kv_heads: Heads of the keys and values, if groups of query heads share them.
        head_features: The width of a head, if it is not features / num_heads.
        num_layers: In each stack.
        activation: `relu`, `silu`, `tanh`, `exact_gelu`, or `gelu`, which is its tanh
            approximation.
        norm: `pre` or `post`: whether the norms come before or after each sublayer.
        dropout: Acts on the embeddings and on each sublayer's output.
        attention_dropout: Acts on the attention weights.
        dtype: `float32` or `bfloat16`, for activations. New parameters and logits are float32.
        remat: Computes each layer again in the backward pass, to save memory.
        implementation: As in `attention`. The fused kernels and cuDNN cannot use a cache, so
            decoding then takes `auto`.
        rms_norm: True for RMSNorm in place of LayerNorm.
        gated_mlp: True for a feed-forward layer whose activation gates a second projection.
        biases: False for projections without biases.
        tied: False for logits with a table of their own, and not that of the inputs.
        query_key_norm: True for a norm of each head's query and key, before any rotation.
        scale_embedding: False for token embeddings that are not multiplied by sqrt(features).

    Llama has `rms_norm`, `gated_mlp` and `activation="silu"`, and neither `biases` nor `tied`.

    >>> from relpos_jax import Shaw
    >>> Architecture(vocab_size=1000, position=Shaw(clip=16), features=256, num_heads=4).head_dim
    64
    """

    vocab_size: int
    position: Scheme
    conventions: Conventions = dataclasses.field(default=Conventions())
    decoder_position: Scheme | None = None
    _: dataclasses.KW_ONLY
    features: int = 512
    num_heads: int = 8
    num_kv_heads: int | None = None
    head_features: int | None = None
    num_layers: int = 6
    mlp_features: int = 2048
    activation: str = "relu"
    norm: str = "pre"
    dropout: float = 0.1
    attention_dropout: float = 0.0
    dtype: str = "float32"
    remat: bool = False
    implementation: str = "auto"
    rms_norm: bool = False
    gated_mlp: bool = False
    biases: bool = True
    tied: bool = True
    query_key_norm: bool = False
    scale_embedding: bool = True

    def __post_init__(self) -> None:
        _check_scheme("position", self.position)
        if self.decoder_position is not None:
            _check_scheme("decoder_position", self.decoder_position)
        for name in ("vocab_size", "features", "num_heads", "num_layers", "mlp_features"):
            checks.integer(name, getattr(self, name), 1)
        for scheme in (self.position, self.of_decoder):
            if (count := len(turns(scheme))) > self.num_layers:
                raise InputError(
                    f"There are {count} schemes for the layers to take in turn, but "
                    f"num_layers is {self.num_layers}; give no more schemes than layers."
                )
        if not isinstance(self.conventions, Conventions):
            raise InputError(f"conventions is {self.conventions!r}; give sizes by keyword.")
        if self.head_features is None:
            positioning.head_dim("features", self.features, self.num_heads)
        else:
            checks.integer("head_features", self.head_features, 1)
        positioning.kv_heads(self.num_heads, self.num_kv_heads)
        checks.choice("activation", self.activation, ACTIVATIONS)
        checks.choice("norm", self.norm, ("pre", "post"))
        checks.rate("dropout", self.dropout)
        checks.rate("attention_dropout", self.attention_dropout)
        checks.choice("dtype", self.dtype, ("float32", "bfloat16"))
        checks.flags(self, "remat", "rms_norm", "gated_mlp", "biases", "tied")
        checks.flags(self, "query_key_norm", "scale_embedding")
        checks.choice("implementation", self.implementation, IMPLEMENTATIONS)

    @property
    def of_decoder(self) -> Scheme:
        return self.decoder_position or self.position

    @property
    def head_dim(self) -> int:
        return self.head_features or self.features // self.num_heads

    @property
    def attention_scale(self) -> float:
        width = self.head_dim if self.conventions.scale_attention else 1
        return (width * self.conventions.scaled_terms) ** -0.5

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads


def _check_scheme(name: str, scheme: Any) -> None:
    if not isinstance(scheme, Scheme):
        raise InputError(f"{name} is {scheme!r}; give a scheme, such as rp.Shaw(16).")
    if scheme.parts and not any(part.stands_alone for part in scheme.parts):
        raise InputError(
            f"{name} is {scheme!r}, which changes positions that nothing reads; "
            f"add a scheme that does, as in 'sinusoidal+{scheme.parts[0].name}'."
        )


def default_options() -> dict[str, Any]:
    """The body of `config.model`."""
    return {f.name: f.default for f in dataclasses.fields(Architecture) if f.kw_only}
