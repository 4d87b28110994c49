"""Length generalisation on synthetic problems, after Kazemnejad et al. 2023."""

from relpos_jax.tasks.algorithmic.examples import Example, PositionedExample, Step
from relpos_jax.tasks.algorithmic.settings import defaults
from relpos_jax.tasks.algorithmic.task import Algorithmic

__all__ = ["Algorithmic", "Example", "PositionedExample", "Step", "defaults"]
