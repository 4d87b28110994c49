"""Position schemes, one per file. They supply tables and transforms; `core` does the attention."""

from relpos_jax.schemes.alibi import ALiBi
from relpos_jax.schemes.axial_rope import AxialRoPE
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.chunks import Chunks
from relpos_jax.schemes.cope import CoPE
from relpos_jax.schemes.crowding import Crowding
from relpos_jax.schemes.deberta import DeBERTa
from relpos_jax.schemes.fire import FIRE
from relpos_jax.schemes.forgetting import Forgetting
from relpos_jax.schemes.graph import Graph
from relpos_jax.schemes.grid import GridShaw
from relpos_jax.schemes.grid_bias import GridBias
from relpos_jax.schemes.inkling import Inkling
from relpos_jax.schemes.learned import Learned
from relpos_jax.schemes.log_scale import LogScale
from relpos_jax.schemes.nope import NoPE
from relpos_jax.schemes.offset_bias import OffsetBias
from relpos_jax.schemes.pair_score import PairScore, Scan
from relpos_jax.schemes.per_layer import PerLayer
from relpos_jax.schemes.pope import PoPE
from relpos_jax.schemes.randomized import RandomPositions
from relpos_jax.schemes.rope import RoPE
from relpos_jax.schemes.shape import SHAPE
from relpos_jax.schemes.shaw import Shaw
from relpos_jax.schemes.side import Side
from relpos_jax.schemes.sink import Sink
from relpos_jax.schemes.sinusoidal import Sinusoidal
from relpos_jax.schemes.soft_cap import SoftCap
from relpos_jax.schemes.stepped_scale import SteppedScale
from relpos_jax.schemes.stick_breaking import StickBreaking
from relpos_jax.schemes.t5 import T5Bias
from relpos_jax.schemes.table import SCHEMES, default_options, from_config, register
from relpos_jax.schemes.terms import Tables, Terms, TokenTable
from relpos_jax.schemes.times import Times
from relpos_jax.schemes.window import Window
from relpos_jax.schemes.xl import TransformerXL
from relpos_jax.schemes.xpos import XPos

__all__ = [
    "FIRE",
    "SCHEMES",
    "SHAPE",
    "ALiBi",
    "AxialRoPE",
    "Chunks",
    "CoPE",
    "Crowding",
    "DeBERTa",
    "Forgetting",
    "Graph",
    "GridBias",
    "GridShaw",
    "Inkling",
    "Learned",
    "LogScale",
    "NoPE",
    "OffsetBias",
    "PairScore",
    "PerLayer",
    "PoPE",
    "RandomPositions",
    "RoPE",
    "Scan",
    "Scheme",
    "Shaw",
    "Side",
    "Sink",
    "Sinusoidal",
    "SoftCap",
    "SteppedScale",
    "StickBreaking",
    "T5Bias",
    "Tables",
    "Terms",
    "Times",
    "TokenTable",
    "TransformerXL",
    "Window",
    "XPos",
    "default_options",
    "from_config",
    "register",
]
