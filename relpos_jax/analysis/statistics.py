"""95% intervals over seeds, and significance over test sentences."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np
from sacrebleu.metrics import BLEU
from sacrebleu.significance import PairedTest, Result
from scipy import stats

from relpos_jax.tasks.translation.scores import bleu_metric

LENGTH_GROUPS = 4


@dataclasses.dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None
    """Half the width of the interval. One seed gives none."""

    @property
    def excludes_zero(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin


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
    for steady, other in ((values, baseline), (baseline, values)):
        if np.ptp(steady) == 0:  # Welch's is then the other's own interval, and SciPy would warn.
            return Estimate(gap, mean(other).margin)
    low, high = stats.ttest_ind(values, baseline, equal_var=False).confidence_interval()
    return Estimate(gap, float(high - low) / 2)


def bleu_of(signature: str) -> BLEU:
    """The metric that a run was scored with."""
    tokenizer = dict(part.split(":") for part in signature.split("|"))["tok"]
    # The MeCab tokenisers add their version to their name.
    return bleu_metric("-".join(tokenizer.split("-")[:2]))


def paired_bootstrap(
    hypotheses: list[str], baseline: list[str], references: list[str], bleu: BLEU
) -> float:
    """The p-value of `sacrebleu --paired-bs`, with 1,000 resamples."""
    systems: list[tuple[str, Sequence[str]]] = [("baseline", baseline), ("system", hypotheses)]
    _, scores = PairedTest(systems, {"BLEU": bleu}, [references], "bs", n_samples=1000)()
    theirs, ours = cast(list[Result], scores["BLEU"])
    if ours.score == theirs.score:
        return 1.0  # sacreBLEU may find a difference of zero highly significant.
    return float(cast(float, ours.p_value))


def bleu_by_length(
    sources: list[str], hypotheses: list[str], references: list[str], bleu: BLEU
) -> dict[str, float]:
    """BLEU in groups of about equal size, by the source's number of words."""
    lengths = np.array([len(line.split()) for line in sources])
    bounds = np.quantile(lengths, np.arange(1, LENGTH_GROUPS) / LENGTH_GROUPS)
    groups, scores = np.searchsorted(bounds, lengths), {}
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        score = bleu.corpus_score(
            [hypotheses[i] for i in members], [[references[i] for i in members]]
        )
        scores[f"{lengths[members].min()}-{lengths[members].max()}"] = score.score
    return scores
