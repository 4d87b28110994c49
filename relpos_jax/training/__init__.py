"""One training loop for every task, and the folders that it writes."""

from relpos_jax.training.config_checks import check_config
from relpos_jax.training.evaluation import evaluate
from relpos_jax.training.runs import Run, open_run, train

__all__ = ["Run", "check_config", "evaluate", "open_run", "train"]
