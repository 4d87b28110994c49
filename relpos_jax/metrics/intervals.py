"""95% intervals over seeds, and the tests that go with them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import stats


@dataclasses.dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None
    """Half the width of the interval. One seed gives none."""
    p: float | None = None
    """For a difference with an interval, the two-sided p-value of there being none."""


def mean(values: Sequence[float]) -> Estimate:
    """Student's interval."""
    if len(values) < 2:
        return Estimate(values[0], None)
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Estimate(float(np.mean(values)), float(margin))


def difference(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Welch's interval, which allows the two variants different spreads."""
    gap = float(np.mean(values) - np.mean(baseline))
    if min(len(values), len(baseline)) < 2:
        return Estimate(gap, None)
    if np.ptp(values) == np.ptp(baseline) == 0:
        return Estimate(gap, 0.0, float(values[0] == baseline[0]))
    # If one has no spread, Welch's test is the other's own, and SciPy would warn.
    if np.ptp(values) == 0 or np.ptp(baseline) == 0:
        steady, other = sorted((values, baseline), key=lambda x: np.ptp(x))
        test = stats.ttest_1samp(other, steady[0])
    else:
        test = stats.ttest_ind(values, baseline, equal_var=False)
    low, high = test.confidence_interval()
    return Estimate(gap, float(high - low) / 2, float(test.pvalue))


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrects p-values for their number (Holm 1979), however the tests depend on each other.

    >>> holm([0.25, 0.0625, 0.5])
    [0.5, 0.1875, 0.5]
    """
    order = np.argsort(p_values)
    scaled = np.sort(p_values) * np.arange(len(order), 0, -1)
    return np.minimum(np.maximum.accumulate(scaled), 1)[np.argsort(order)].tolist()
