"""The details in which published families of models differ."""

import dataclasses

from relpos_jax.errors import checks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conventions:
    """The defaults are those of a model trained here. `relpos_jax.pretrained` sets the others."""

    # In a layer.
    norm_epsilon: float = 1e-6
    rms_norm: bool = False
    """Norms that neither centre nor shift."""
    biases: bool = True
    """Whether the projections of attention and of the feed-forward layer have a bias."""
    qkv_bias: bool | None = None
    out_bias: bool | None = None
    """These two override `biases` for the projections before attention, and the one after it."""
    head_dim: int | None = None
    """If not features / num_heads."""
    scale_attention: bool = True
    """Whether the products of queries and keys are divided by sqrt(head_dim)."""
    scaled_terms: int = 1
    """They are also divided by the root of this, as DeBERTa's three products are."""
    query_key_norm: bool = False
    """A norm of each head's query and key, before any rotation."""
    gated_mlp: bool = False
    """Whether the activation is multiplied by a second projection."""
    parallel_mlp: bool = False
    """Whether the feed-forward layer reads the layer's input, and not attention's output."""
    convolution_width: int = 0
    """Of a convolution that runs beside the first layer, as in DeBERTa-v2."""
    convolution_activation: str = "tanh"

    # At the input.
    scale_embedding: bool = True
    """Whether token embeddings are multiplied by sqrt(features)."""
    embedding_features: int | None = None
    """The width of the token table, if it is projected to `features` and back."""
    token_types: int = 0
    embedding_norm: bool = False
    """A norm of the sum of all embeddings."""

    # At the output.
    logits: bool = True
    output_transform: bool = False
    """A projection, the activation and a norm before the logits."""
    scale_output: bool = False
    """Whether the logits are divided by sqrt(features)."""
    tied: bool = True
    """Whether the logits use the inputs' table."""
    output_bias: bool = False

    def __post_init__(self) -> None:
        checks.above("norm_epsilon", self.norm_epsilon, 0)
        checks.integer("token_types", self.token_types, 0)
        checks.integer("scaled_terms", self.scaled_terms, 1)
        checks.integer("convolution_width", self.convolution_width, 0)
        for name in ("head_dim", "embedding_features"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 1)
        checks.flags(self, *(f.name for f in dataclasses.fields(self) if f.type is bool))
