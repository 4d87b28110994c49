"""Whole Transformers in Flax Linen, under any position scheme, and decoding with them."""

from relpos_jax.models.architecture import Architecture, default_options
from relpos_jax.models.beam import beam_search
from relpos_jax.models.conventions import Conventions
from relpos_jax.models.loss import cross_entropy
from relpos_jax.models.sampling import generate
from relpos_jax.models.sequence import SEQUENCE_AXIS
from relpos_jax.models.stack import Memory
from relpos_jax.models.tokens import Tokens
from relpos_jax.models.transformers import Decoder, Encoder, EncoderDecoder

__all__ = [
    "SEQUENCE_AXIS",
    "Architecture",
    "Conventions",
    "Decoder",
    "Encoder",
    "EncoderDecoder",
    "Memory",
    "Tokens",
    "beam_search",
    "cross_entropy",
    "default_options",
    "generate",
]
