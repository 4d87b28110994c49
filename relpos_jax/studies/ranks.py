"""The ranking of a length study's variants by their accuracy at unseen lengths."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats

from relpos_jax.metrics import intervals
from relpos_jax.metrics.tables import plain
from relpos_jax.studies.lengths import Groups, falls_short
from relpos_jax.studies.outcomes import Arm, Outcome

METHOD = """\
A contest is one group with one seed, once all the variants that a table ranks have finished. It
ranks them by accuracy at unseen lengths, and tied variants share the mean of their ranks. MRR is
the mean of 1 / rank over the contests; it changes with the set of variants. The ± of a rank or an
MRR is Student's 95% interval over the seeds' own means, and is left out until all seeds have
finished the same groups. It covers the choice of seeds, and not of problems. A contest is "learnt"
if no run in it is flagged. The published MRR of Kazemnejad et al. 2023 is over 17 problems at their
size, with ties broken by row order."""

_PUBLISHED_MRR = {"none": 0.69, "t5": 0.55, "alibi": 0.50, "rope": 0.33, "sinusoidal": 0.22}

Rows = list[dict[str, str]]


class Contest(NamedTuple):
    group: str
    seed: str
    runs: dict[str, Outcome]
    """By the name of their variant."""


def tables(groups: Groups) -> dict[str, Rows]:
    """By title: the paper's five schemes alone, then each set of variants that groups share."""
    of_five: list[Contest] = []
    by_variants: dict[frozenset[str], list[Contest]] = collections.defaultdict(list)
    for group, arms in groups.items():
        five = [arm for arm in arms if arm.variant.name in _PUBLISHED_MRR]
        if has_five := len(five) == len(_PUBLISHED_MRR):
            of_five += _contests(group, five)
        if len(arms) > (len(five) if has_five else 1):
            by_variants[frozenset(arm.variant.name for arm in arms)] += _contests(group, arms)
    found = {}
    if of_five:
        found[_title("The paper's five schemes", of_five)] = _rows(of_five, _PUBLISHED_MRR)
    for contests in filter(None, by_variants.values()):
        found[_title("All variants", contests)] = _rows(contests, {})
    return found


def _contests(group: str, arms: list[Arm]) -> Iterator[Contest]:
    for seed in (run.seed for run in arms[0].runs):
        runs = {arm.variant.name: run for arm in arms for run in arm.runs if run.seed == seed}
        if len(runs) == len(arms) and all("unseen_accuracy" in x.results for x in runs.values()):
            yield Contest(group, seed, runs)


def _title(what: str, contests: Sequence[Contest]) -> str:
    groups = ", ".join(dict.fromkeys(contest.group for contest in contests))
    return f"{what}, ranked on {groups}" if groups else f"{what}, ranked"


def _rows(contests: Sequence[Contest], published: dict[str, float]) -> Rows:
    names = list(contests[0].runs)
    scores = np.array([[c.runs[x].results["unseen_accuracy"] for x in names] for c in contests])
    ranks = stats.rankdata(-scores, "average", axis=1)
    columns = {
        "mean rank": _means(ranks, contests),
        f"MRR, all {len(contests)}": _means(1 / ranks, contests),
    }
    learnt = [i for i, c in enumerate(contests) if not any(map(falls_short, c.runs.values()))]
    if 0 < len(learnt) < len(contests):
        chosen = [contests[i] for i in learnt]
        columns[f"MRR, the {len(learnt)} learnt"] = _means(1 / ranks[learnt], chosen)
    return [
        {
            "variant": plain(names[i]),
            **{title: cells[i] for title, cells in columns.items()},
            "published MRR": f"{published[names[i]]:.2f}" if published else "",
            "flagged runs": str(sum(falls_short(c.runs[names[i]]) for c in contests)),
        }
        for i in np.argsort(-np.mean(1 / ranks, axis=0), kind="stable")
    ]


def _means(values: Float[np.ndarray, "contest variant"], contests: Sequence[Contest]) -> list[str]:
    """Each variant's mean, with an interval if every seed has the same groups."""
    by_seed = collections.defaultdict(list)
    for index, contest in enumerate(contests):
        by_seed[contest.seed].append(index)
    groups = {frozenset(contests[i].group for i in indices) for indices in by_seed.values()}
    if len(by_seed) == 1 or len(groups) > 1:
        return [f"{mean:.2f}" for mean in values.mean(0)]
    # A seed is the unit: its runs of different problems may start from the same weights.
    of_seeds = np.array([values[indices].mean(0) for indices in by_seed.values()])
    return [f"{x.mean:.2f} ± {x.margin:.2f}" for x in map(intervals.mean, of_seeds.T.tolist())]
