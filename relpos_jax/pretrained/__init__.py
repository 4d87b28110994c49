"""Published models in this package's own stacks, with their positions extended or added to."""

from relpos_jax.pretrained.extension import extend
from relpos_jax.pretrained.loading import load
from relpos_jax.pretrained.model import Model
from relpos_jax.pretrained.retrofitting import faded, retrofit
from relpos_jax.pretrained.tokenizer import Tokenizer
from relpos_jax.pretrained.tuning import Tuning, default_options

__all__ = ["Model", "Tokenizer", "Tuning", "default_options", "extend", "faded", "load", "retrofit"]
