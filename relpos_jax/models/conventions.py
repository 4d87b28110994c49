"""The details in which published families of models differ."""

import dataclasses

from relpos_jax.errors import InputError, checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conventions:
    """The defaults are those of a model trained here. `rp.pretrained.load` sets the others.

    Attributes:
        norm_epsilon: Is added to the variance in every norm.
        norm_bias: Whether a LayerNorm has a bias.
        norm_from_zero: Whether a norm multiplies by 1 + its scale, as in Gemma.
        first_norm: False if the first layer's attention has no norm before it, as in ModernBERT.
        sublayer_norms: Further norms of the outputs of self-attention and the feed-forward layer.
        qkv_bias, out_bias: Whether the projections before attention, and the one after it, have a
            bias. None follows the architecture's `biases`.
        scale_attention: Whether the products of queries and keys are divided by sqrt(head_dim).
        scaled_terms: They are also divided by the root of this, as in DeBERTa and Gemma.
        parallel_mlp: Whether the feed-forward layer reads the layer's input, and not attention's
            output.
        convolution_width, convolution_activation: Of a convolution that runs beside the first
            layer, as in DeBERTa-v2. A width of 0 means none.
        embedding_features: The width of the token table, if it is projected to `features` and back.
        token_types: The rows of a table for `Tokens.type_ids`, as in BERT.
        input_convolution: The width and the groups of a convolution that is added to an encoder's
            input, as in wav2vec 2.0.
        embedding_norm: A norm of the sum of all embeddings.
        logits: False for an encoder that came without a head, and so refuses to give logits.
        output_transform: A projection, the activation and a norm before the logits.
        scale_output: Whether the logits are divided by sqrt(features).
        output_bias: Whether the logits have a bias.
        logit_cap: If given, each logit becomes cap * tanh(logit / cap).

    >>> from relpos_jax import RoPE, models
    >>> models.Architecture(100, RoPE(), Conventions(scale_attention=False)).attention_scale
    1.0
    """

    # In a layer.
    norm_epsilon: float = 1e-6
    norm_bias: bool = True
    norm_from_zero: bool = False
    first_norm: bool = True
    sublayer_norms: bool = False
    qkv_bias: bool | None = None
    out_bias: bool | None = None
    scale_attention: bool = True
    scaled_terms: int = 1
    parallel_mlp: bool = False
    convolution_width: int = 0
    convolution_activation: str = "tanh"

    # At the input.
    embedding_features: int | None = None
    token_types: int = 0
    input_convolution: tuple[int, int] | None = None
    embedding_norm: bool = False

    # At the output.
    logits: bool = True
    output_transform: bool = False
    scale_output: bool = False
    output_bias: bool = False
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        checks.above("norm_epsilon", self.norm_epsilon, 0)
        checks.integer("token_types", self.token_types, 0)
        checks.integer("scaled_terms", self.scaled_terms, 1)
        checks.integer("convolution_width", self.convolution_width, 0)
        if self.embedding_features is not None:
            checks.integer("embedding_features", self.embedding_features, 1)
        if (sizes := self.input_convolution) is not None:
            if not isinstance(sizes, tuple | list) or len(sizes) != 2:
                raise InputError(f"input_convolution is {sizes!r}; give a pair (width, groups).")
            for size in sizes:
                checks.integer("an entry of input_convolution", size, 1)
            object.__setattr__(self, "input_convolution", tuple(sizes))
        if self.logit_cap is not None:
            checks.above("logit_cap", self.logit_cap, 0)
        checks.flags(self, *(f.name for f in dataclasses.fields(self) if f.type is bool))

    @property
    def convolves(self) -> bool:
        """Whether a convolution reads the tokens on both sides."""
        return bool(self.convolution_width or self.input_convolution)
