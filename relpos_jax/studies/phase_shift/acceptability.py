"""Minimal pairs such as BLiMP's, and the perplexity of plain sentences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from relpos_jax.data import downloads, jsonl, sources, text
from relpos_jax.metrics import measures
from relpos_jax.studies.phase_shift.readings import Text
from relpos_jax.studies.phase_shift.scoring import Scorer, Scores, accuracies

# BLiMP's files have 13 terms. Its paper has 12 phenomena, with nine sets in argument structure.
_PHENOMENA = {"s-selection": "argument_structure"}


class Pair(NamedTuple):
    good: Text
    bad: Text
    phenomenon: str


def read_pairs(path: str | None, encoding: str, limit: int | None) -> list[Pair]:
    """Returns the first `limit` pairs of the file, or else of each of BLiMP's."""
    blimp = sources.DATA_SETS["blimp"].sha256
    pairs = []
    for file in [path] if path else map(str, downloads.locate("blimp", list(blimp))):
        for row in jsonl.read(file, encoding)[:limit]:
            term = row.text("linguistics_term") if "linguistics_term" in row.fields else "other"
            sides = (row.text(f"sentence_{side}").strip() for side in ("good", "bad"))
            good, bad = (Text(side, row.place) for side in sides)
            pairs.append(Pair(good, bad, _PHENOMENA.get(term, term)))
    return pairs


def read_sentences(path: str | None, encoding: str, limit: int | None) -> list[Text]:
    """Returns the first `limit` lines that are not blank, or else BLiMP's good sentences."""
    if not path:
        return [pair.good for pair in read_pairs(None, encoding, limit)]
    lines = enumerate(text.read_lines(path, encoding, option="--encoding"), 1)
    return [Text(line.strip(), f"{path}, line {n}") for n, line in lines if line.strip()][:limit]


def judge(scorer: Scorer, pairs: Sequence[Pair], per_token: bool) -> dict[str, Any]:
    """A pair is right if its grammatical sentence scores strictly higher."""
    scores = scorer.score([side for pair in pairs for side in (pair.good, pair.bad)])
    good, bad = slice(0, None, 2), slice(1, None, 2)
    margins = {by: scores.ranking(by)[:, good] - scores.ranking(by)[:, bad] for by in (False, True)}
    right = margins[per_token] > 0
    overall = accuracies({by: margin > 0 for by, margin in margins.items()}, per_token)
    phenomena = np.array([pair.phenomenon for pair in pairs])
    rows = [
        {
            **fluency,
            **overall[i],
            "ties": int(np.sum(margins[per_token][i] == 0)),
            "phenomena": {
                name: {"examples": int(chosen.sum()), **measures.accuracy(right[i, chosen])}
                for name in sorted(set(phenomena.tolist()))
                for chosen in [phenomena == name]
            },
        }
        for i, fluency in enumerate(_fluency(scorer.shifts, scores, good))
    ]
    return {**scores.counts(), "rows": rows}


def perplexities(scorer: Scorer, sentences: Sequence[Text]) -> dict[str, Any]:
    scores = scorer.score(sentences)
    rows = _fluency(scorer.shifts, scores, slice(None))
    for row, per_token in zip(rows, scores.ranking(per_token=True), strict=True):
        row["sentence_perplexities"] = np.exp(-per_token).tolist()
    return {**scores.counts(), "rows": rows}


def _fluency(shifts: Sequence[int], scores: Scores, which: slice) -> list[dict[str, Any]]:
    shares = measures.best_shift_shares(scores.ranking(per_token=True)[:, which])
    return [
        {
            "shift": shift,
            **measures.perplexity(logs[which], scores.tokens[which]),
            "best_shift_share": share,
        }
        for shift, logs, share in zip(shifts, scores.log_probability, shares, strict=True)
    ]
