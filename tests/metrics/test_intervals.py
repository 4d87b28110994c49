import json
import subprocess
import sys

import numpy as np
import pytest
import sacrebleu

from relpos_jax.metrics import intervals, translation


def test_intervals_match_the_tables_of_t():
    # t(0.975) is 4.303 for 2 degrees of freedom, and 2.776 for 4.
    mean = intervals.mean([1, 2, 3])
    assert (mean.mean, mean.margin) == (2, pytest.approx(4.303 / 3**0.5, 1e-3))
    gap = intervals.difference([4, 5, 6], [1, 2, 3])
    assert (gap.mean, gap.margin) == (3, pytest.approx(2.776 * (2 / 3) ** 0.5, 1e-3))
    assert intervals.difference(np.array([1, 2, 3]) + gap.margin, [1, 2, 3]).p == pytest.approx(
        0.05
    )


def test_holm_rejects_what_the_stepwise_procedure_does():
    for p in np.random.default_rng(0).uniform(0, 0.06, (50, 4)):
        rejected = []
        for rank, value in enumerate(sorted(p)):
            if value >= 0.05 / (4 - rank):
                break
            rejected.append(value)
        assert [x < 0.05 for x in intervals.holm(p)] == [x in rejected for x in p]


@pytest.mark.filterwarnings("error")
def test_seeds_that_agree_leave_the_other_variants_interval():
    for pair in ([0.1] * 3, [1, 2, 3]), ([1, 2, 3], [0.1] * 3):
        assert intervals.difference(*pair).margin == pytest.approx(4.303 / 3**0.5, 1e-3)
        # With 2 degrees of freedom, p is 1 - t / sqrt(t^2 + 2).
        assert intervals.difference(*pair).p == pytest.approx(1 - (10.83 / 12.83) ** 0.5)
    assert intervals.difference([0.1] * 3, [0.3] * 2).margin == 0
    assert [intervals.difference([0.1] * 3, [x] * 2).p for x in (0.1, 0.3)] == [1, 0]


def test_one_seed_supports_no_verdict():
    assert intervals.mean([1]).margin is None
    assert intervals.difference([90], [1, 2]).p is None


def noisy(seed, rate):
    rng = np.random.default_rng(seed)
    words = [[f"w{i + j}" for j in range(4 + i % 8)] for i in range(40)]
    return [" ".join("x" if rng.random() < rate else word for word in line) for line in words]


def test_the_bootstrap_is_the_sacrebleu_commands(tmp_path):
    texts = {"system": noisy(1, 0.15), "baseline": noisy(2, 0.2), "references": noisy(0, 0)}
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    flags = ["references", "-i", "baseline", "system", "--paired-bs", "-f", "json"]
    output = subprocess.check_output([sys.executable, "-m", "sacrebleu", *flags], cwd=tmp_path)
    bleu = translation.bleu_of("nrefs:1|tok:13a")
    p = translation.paired_bootstrap(*texts.values(), bleu)
    assert 0.002 < p == json.loads(output)[1]["BLEU"]["p_value"]
    assert translation.paired_bootstrap(texts["system"], texts["system"], noisy(0, 0), bleu) == 1
    other_mistakes = [line.replace("x", "y") for line in texts["system"]]
    assert translation.paired_bootstrap(texts["system"], other_mistakes, noisy(0, 0), bleu) == 1


def test_length_groups_hold_every_sentence_once():
    references, hypotheses = noisy(0, 0), noisy(1, 0.1)
    scores = translation.bleu_by_length(references, hypotheses, references, sacrebleu.BLEU())
    assert list(scores) == ["4-5", "6-7", "8-9", "10-11"]
    longest = [i for i in range(40) if i % 8 >= 6]
    own = ([lines[i] for i in longest] for lines in (hypotheses, references))
    assert scores["10-11"] == sacrebleu.corpus_bleu(next(own), [next(own)]).score
