"""The literal formulas that `relpos check` ships, and those of the schemes that only tests have."""

import numpy as np

from relpos_jax.diagnostics.check.formulas import (
    FORMULAS,
    attention,
    float64,
    rotate,
    sinusoid,
    t5_bucket,
)

__all__ = ["attention", "float64", "rotate", "sinusoid", "t5_bucket"]


def _kerple(pairs, scheme, params):
    """The logarithmic form, which the tutorial adds from outside the package."""
    a, p = (np.log1p(np.exp(params[name])) for name in "ap")
    pairs.bias -= p * np.log(1 + a * np.abs(pairs.offset)[..., None])


FORMULAS["kerple"] = _kerple
