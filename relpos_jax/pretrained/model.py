"""One kind of object for every trained model that reads text."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath
from flax import struct
from jaxtyping import Array, Float

from relpos_jax.errors import InputError
from relpos_jax.models import Architecture, Decoder, Encoder, EncoderDecoder, Tokens
from relpos_jax.models.block import Hidden
from relpos_jax.pretrained import generation
from relpos_jax.pretrained.chat import Conversation
from relpos_jax.pretrained.tokenizer import Tokenizer

Module = Decoder | Encoder | EncoderDecoder

KINDS: dict[str, type[Module]] = {
    "causal": Decoder,
    "masked": Encoder,
    "encoder-decoder": EncoderDecoder,
}


class Model(struct.PyTreeNode):
    """A Transformer with its weights and tokenizer.

    It is a tree whose leaves are `params`. Pass it as an argument of a jitted function: closing
    over it would compile the weights in. `target`, the decoder's input, is for an encoder-decoder,
    and `key` turns on dropout and training-time changes to the positions.
    """

    params: Any
    kind: str = struct.field(pytree_node=False)
    """One of "causal", "masked" and "encoder-decoder"."""
    arch: Architecture = struct.field(pytree_node=False)
    _tokenizer: Tokenizer | None = struct.field(pytree_node=False)
    train_length: int | None = struct.field(pytree_node=False, default=None)
    """How many tokens it was trained to read at once, if its files say."""

    @property
    def module(self) -> Module:
        """The Linen module, whose variables are `{"params": params}`."""
        return KINDS[self.kind](self.arch)

    @property
    def tokenizer(self) -> Tokenizer:
        """Raises `InputError` if the model came without one."""
        if self._tokenizer is None:
            raise InputError(
                "This model came without a tokenizer. Put its tokenizer.json beside its weights: "
                "a transformers tokenizer's save_pretrained writes one."
            )
        return self._tokenizer

    @property
    def length_limit(self) -> int | None:
        """How many positions there are, counted from 0; None if there is no limit."""
        return self.arch.position.length_limit

    def hidden(
        self, tokens: Tokens, target: Tokens | None = None, key: jax.Array | None = None
    ) -> Hidden:
        """Returns the last stack's output."""
        return self._apply(*self._inputs(tokens, target), key, method="hidden")

    def head(self, hidden: Float[Array, "*n features"]) -> Float[Array, "*n vocab"]:
        """Returns the logits of any selection of `hidden`'s vectors."""
        return self._apply(method=lambda module: module.embedding.logits(hidden))

    def logits(
        self, tokens: Tokens, target: Tokens | None = None, key: jax.Array | None = None
    ) -> Float[Array, "b n vocab"]:
        """Returns the logits of each next token or, from a masked model, of the token itself."""
        return self.head(self.hidden(tokens, target, key))

    def attention_weights(
        self, tokens: Tokens, target: Tokens | None = None
    ) -> dict[str, Float[Array, "layers b h q k"]]:
        """Returns the weights under those of "encoder", "decoder" and "cross" that exist."""
        inputs = self._inputs(tokens, target)
        sown = self._apply(*inputs, method="hidden", mutable="intermediates")[1]["intermediates"]

        def collect(stack: str, sublayer: str) -> jax.Array:
            layers = (sown[stack][f"layer_{i}"] for i in range(self.arch.num_layers))
            return jnp.stack([layer[sublayer]["attention_weights"][0] for layer in layers])

        weights = {stack: collect(stack, "self_attention") for stack in sown}
        if target is not None:
            weights["cross"] = collect("decoder", "cross_attention")
        return weights

    def generate(
        self,
        prompts: Sequence[str | Conversation],
        *,
        max_length: int = 64,
        chat: bool = False,
        batch_size: int = 16,
        **sampling: Any,
    ) -> list[str]:
        """Returns the text that follows each prompt, up to an end token or `max_length` tokens.

        With `chat`, a prompt is a user's message, or a list of dicts with a `role` and a `content`,
        and goes through the model's chat template. `sampling` may be `key`, `temperature`, `top_k`
        and `top_p`, as in `models.generate`: without a `key`, it takes the likeliest tokens.
        """
        sizes = {"max_length": max_length, "batch_size": batch_size}
        return generation.texts(self, prompts, chat, **sizes, **sampling)

    def save(self, folder: epath.PathLike) -> str | None:
        """Writes the weights, config and tokenizer into a new or empty folder, which `load` opens.

        Returns the `model_type` as which transformers opens it too, or None if transformers has no
        such architecture, and so refuses the folder.
        """
        from relpos_jax.pretrained import saving  # Reading and writing are built on this class.

        return saving.save(self, folder)

    def _apply(self, *inputs: Any, **options: Any) -> Any:
        return self.module.apply({"params": self.params}, *inputs, **options)

    def _inputs(self, tokens: Tokens, target: Tokens | None) -> tuple[Tokens, ...]:
        if (target is None) == (self.kind == "encoder-decoder"):
            remedy = "give the decoder's input as target" if target is None else "leave out target"
            raise InputError(f"This model's kind is {self.kind}; {remedy}.")
        return (tokens,) if target is None else (tokens, target)


def random_params(kind: str, arch: Architecture, key: jax.Array) -> Any:
    """Returns fresh parameters, with those of the head, which an `Encoder` alone would not make."""
    tokens = Tokens(jnp.zeros((1, 1), jnp.int32), edges=jnp.zeros((1, 1, 1), jnp.int32))
    inputs = (tokens, tokens.replace(edges=None)) if kind == "encoder-decoder" else (tokens,)

    def logits(module: Module) -> jax.Array:
        hidden = module.hidden(*inputs)  # type: ignore[arg-type]
        return module.embedding.logits(hidden) if arch.conventions.logits else hidden

    return KINDS[kind](arch).init(key, method=logits)["params"]


@functools.lru_cache(16)  # Tracing a deep model takes seconds.
def param_shapes(kind: str, arch: Architecture) -> Any:
    return jax.eval_shape(functools.partial(random_params, kind, arch), jax.random.key(0))
