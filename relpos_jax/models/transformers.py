"""The three kinds of Transformer, built from one stack.

`key`, one random key or one per row, turns on dropout and training-time changes to the positions.
Without it a model evaluates.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from relpos_jax.core.dropout import row_keys
from relpos_jax.errors import InputError, checks
from relpos_jax.models.architecture import Architecture
from relpos_jax.models.block import Hidden, Source
from relpos_jax.models.embedding import Embedding
from relpos_jax.models.stack import Memory, Past, Stack
from relpos_jax.models.tokens import Tokens, check_tokens
from relpos_jax.schemes import Scheme
from relpos_jax.schemes.base import chunk_sizes
from relpos_jax.schemes.per_layer import turns

Logits = Float[Array, "b n vocab"]


def _keys(key: jax.Array | None, tokens: Tokens) -> jax.Array | None:
    return None if key is None else row_keys(key, len(tokens.ids))


def _only_scheme(arch: Architecture) -> Scheme:
    if arch.decoder_position is not None:
        raise InputError(
            "decoder_position (position.decoder_scheme in a config) is set, but this model has "
            "one stack; leave it out."
        )
    return arch.position


class Encoder(nn.Module):
    """Maps tokens to a vector each, attending both ways.

    >>> from relpos_jax import Shaw
    >>> model = Encoder(Architecture(100, Shaw(4), features=16, num_heads=2, num_layers=1))
    >>> tokens = Tokens(jnp.array([[5, 6, 7]]))
    >>> jax.eval_shape(model.init_with_output, jax.random.key(0), tokens)[0].shape
    (1, 3, 16)
    """

    arch: Architecture

    def setup(self) -> None:
        self.embedding = Embedding(self.arch)
        self.encoder = Stack(self.arch, _only_scheme(self.arch), causal=False)

    def __call__(self, tokens: Tokens, key: jax.Array | None = None) -> Hidden:
        return self.hidden(tokens, key)

    def hidden(self, tokens: Tokens, key: jax.Array | None = None) -> Hidden:
        """The same as a call."""
        return self.encoder(self.embedding(tokens), tokens, _keys(key, tokens))[0]

    @nn.nowrap
    def start(self, batch: int, capacity: int, per_step: int | None = None) -> Past:
        """Returns the state for the first `step`, as a `Decoder` does."""
        is_chunked = all(map(chunk_sizes, turns(self.arch.position)))
        if not is_chunked or self.arch.conventions.convolves:
            raise InputError(
                "This encoder's tokens would miss those of later steps; give every layer Chunks, "
                "and the model no convolution."
            )
        return Past.empty(self.arch, self.arch.position, batch, capacity, per_step)

    def step(self, tokens: Tokens, state: Past) -> tuple[Hidden, Past]:
        """Takes any number of whole chunks that follow those of earlier steps."""
        return self.encoder(self.embedding(tokens), tokens, past=state)


class Decoder(nn.Module):
    """A causal language model: maps tokens to the logits of the next ones.

    >>> from relpos_jax import RoPE
    >>> model = Decoder(Architecture(100, RoPE(), features=16, num_heads=2, num_layers=1))
    >>> tokens = Tokens(jnp.array([[5, 6, 7]]))
    >>> jax.eval_shape(model.init_with_output, jax.random.key(0), tokens)[0].shape
    (1, 3, 100)
    """

    arch: Architecture

    def setup(self) -> None:
        self.embedding = Embedding(self.arch)
        self.decoder = Stack(self.arch, _only_scheme(self.arch).for_decoder(), causal=True)

    def __call__(self, tokens: Tokens, key: jax.Array | None = None) -> Logits:
        return self.embedding.logits(self.hidden(tokens, key))

    def hidden(self, tokens: Tokens, key: jax.Array | None = None) -> Hidden:
        """Returns the vectors that the logits are made from."""
        return self.decoder(self.embedding(tokens), tokens, _keys(key, tokens))[0]

    def with_memory(
        self, tokens: Tokens, memory: Memory, key: jax.Array | None = None
    ) -> tuple[Logits, Memory]:
        """Also attends to `memory`, and returns the memory for the tokens that follow."""
        keys = _keys(key, tokens)
        hidden, memory = self.decoder(self.embedding(tokens), tokens, keys, memory=memory)
        return self.embedding.logits(hidden), memory

    @nn.nowrap
    def start(self, batch: int, capacity: int, per_step: int | None = None) -> Past:
        """Returns the state for the first `step`, with room for `capacity` tokens.

        Given `per_step`, the most tokens of any step, a layer under a window or chunks gets only
        the room that it needs.
        """
        return Past.empty(self.arch, self.arch.position, batch, capacity, per_step)

    def step(self, tokens: Tokens, state: Past) -> tuple[Logits, Past]:
        """Takes any number of tokens that follow those of earlier steps."""
        hidden, state = self.decoder(self.embedding(tokens), tokens, past=state)
        return self.embedding.logits(hidden), state


class Translating(struct.PyTreeNode):
    """The state of an encoder-decoder between steps."""

    sources: tuple[Source, ...]
    past: Past


class EncoderDecoder(nn.Module):
    """Maps a source and the decoder's input to the logits of the next target tokens.

    A target segment attends to the source segment with the same id. Cross-attention has no
    position terms, and a `Graph` acts on the source alone.

    >>> from relpos_jax import Shaw
    >>> model = EncoderDecoder(Architecture(100, Shaw(4), features=16, num_heads=2, num_layers=1))
    >>> source, target = Tokens(jnp.array([[5, 6, 7]])), Tokens(jnp.array([[1, 8]]))
    >>> jax.eval_shape(model.init_with_output, jax.random.key(0), source, target)[0].shape
    (1, 2, 100)
    """

    arch: Architecture

    def setup(self) -> None:
        self.embedding = Embedding(self.arch)
        self.encoder = Stack(self.arch, self.arch.position, causal=False)
        of_target = self.arch.of_decoder.for_decoder().select(lambda part: not part.needs_edges)
        self.decoder = Stack(self.arch, of_target, causal=True)

    def _read(self, source: Tokens, keys: jax.Array | None) -> tuple[Source, ...]:
        encoded = self.encoder(self.embedding(source), source, keys)[0]
        return self.decoder.read(encoded, source.segments)

    def __call__(self, source: Tokens, target: Tokens, key: jax.Array | None = None) -> Logits:
        return self.embedding.logits(self.hidden(source, target, key))

    def hidden(self, source: Tokens, target: Tokens, key: jax.Array | None = None) -> Hidden:
        """Returns the vectors that the logits are made from."""
        check_tokens("source", source)
        check_tokens("target", target)
        checks.array("target.ids", target.ids, jnp.integer, batch=len(source.ids), length=None)
        keys = _keys(key, source)
        source_keys, target_keys = (
            (None, None) if keys is None else jax.vmap(jax.random.split)(keys).T
        )
        sources = self._read(source, source_keys)
        return self.decoder(self.embedding(target), target, target_keys, sources=sources)[0]

    def start(
        self, source: Tokens, capacity: int, beams: int = 1, per_step: int | None = None
    ) -> Translating:
        """Encodes the source for `step`, which then takes `beams` adjacent rows per source row."""
        check_tokens("source", source)
        past = Past.empty(
            self.arch, self.decoder.scheme, len(source.ids) * beams, capacity, per_step
        )
        return Translating(self._read(source, None), past)

    def step(self, target: Tokens, state: Translating) -> tuple[Logits, Translating]:
        """Takes any number of target tokens that follow those of earlier steps."""
        embedded = self.embedding(target)
        hidden, past = self.decoder(embedded, target, past=state.past, sources=state.sources)
        return self.embedding.logits(hidden), state.replace(past=past)
