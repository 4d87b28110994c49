"""A model's two ends: from token ids to vectors, and from vectors to logits."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from relpos_jax.core.products import product
from relpos_jax.core.visibility import blank
from relpos_jax.errors import InputError, checks
from relpos_jax.models import block, sequence
from relpos_jax.models.architecture import ACTIVATIONS, Architecture
from relpos_jax.models.block import Hidden
from relpos_jax.models.tokens import Tokens, check_tokens


class Embedding(nn.Module):
    """One table for a model's inputs and its output, and whatever its conventions add."""

    arch: Architecture

    def setup(self) -> None:
        arch, conventions = self.arch, self.arch.conventions
        shape = (arch.vocab_size, conventions.embedding_features or arch.features)
        normal = nn.initializers.normal(shape[1] ** -0.5)
        self.table = self.param("table", normal, shape, jnp.float32)
        self.output_table = (
            self.table if arch.tied else self.param("output_table", normal, shape, jnp.float32)
        )
        self.types = jnp.zeros((1, arch.features), jnp.float32)
        if conventions.token_types:
            self.types = self.param(
                "types", normal, (conventions.token_types, arch.features), jnp.float32
            )
        if conventions.output_bias:
            self.output_bias = self.param(
                "output_bias", nn.initializers.zeros, shape[:1], jnp.float32
            )
        # A layer has parameters only if it is called.
        self.transform, self.transform_norm = block.dense(arch, arch.features), block.norm(arch)
        self.project_vectors = block.dense(arch, arch.features)
        self.project_in = block.dense(arch, arch.features, bias=False)
        self.project_out = block.dense(arch, shape[1], bias=False)

    def __call__(self, tokens: Tokens) -> Hidden:
        check_tokens("tokens", tokens)
        if tokens.vectors is not None:
            return self.project_vectors(blank(tokens.vectors, tokens.segments != 0))
        conventions = self.arch.conventions
        remedy = "use the model's own vocabulary, or raise vocab_size"
        x = checks.rows("ids", self.table, tokens.ids, remedy)
        if self.arch.scale_embedding:
            x = x * self.arch.features**0.5
        if conventions.embedding_features:
            x = self.project_in(x)
        if tokens.type_ids is not None:
            return x + checks.rows("type_ids", self.types, tokens.type_ids, "leave them out")
        return x + self.types[0] if conventions.token_types else x

    def logits(self, hidden: Float[Array, "*n features"]) -> Float[Array, "*n vocab"]:
        arch, conventions = self.arch, self.arch.conventions
        if not conventions.logits:
            raise InputError(
                "This model came without a trained masked-language head, so it has no logits. Use "
                "`hidden`, fine-tune it to classify, or load a model that has such a head."
            )
        # Given two leading axes, XLA's CPU backend transposes the logits for the table's gradient.
        x = sequence.as_rows(hidden)
        if conventions.output_transform:
            x = self.transform_norm(ACTIVATIONS[arch.activation](self.transform(x)))
        if conventions.embedding_features:
            x = self.project_out(x)
        if conventions.scale_output:
            x = x * arch.features**-0.5
        rows = "bn"[1 - x.ndim :]
        logits = product(f"{rows}f,vf->{rows}v", x, self.output_table, arch.dtype, None)
        if conventions.output_bias:
            logits = logits + self.output_bias
        if cap := conventions.logit_cap:
            logits = cap * jnp.tanh(logits / cap)
        return logits.reshape(*hidden.shape[:-1], -1)
