"""A score says if its scheme had rows that were never trained, or never acted."""

import pytest

import relpos_jax as rp
from relpos_jax.schemes import SCHEMES
from relpos_jax.training import caveats, reach
from tests.tasks.language_model import toy

SIZES = (8, 2, 4)


@pytest.mark.parametrize(
    ("scheme", "trained", "scored", "said"),
    [
        (rp.Shaw(16), 12, 96, "shaw has rows for the distances from 12 to 16"),
        (rp.Shaw((16, 0)), 16, 17, "distances from 16 to 16"),
        (rp.Shaw(16), 17, 96, ""),
        (rp.Shaw(16), 12, 12, ""),
        (rp.Shaw(16) + rp.Window(8), 12, 96, ""),
        (rp.PerLayer([rp.Window(8), rp.Shaw(16)]), 12, 96, "shaw has rows"),
        (rp.T5Bias(), 12, 20, "t5 has rows for the distances from 12 to 19"),
        (rp.Inkling(extent=32), 12, 96, "inkling has rows"),
        (rp.DeBERTa(), 12, 96, "deberta has rows"),
        (rp.Learned(99), 12, 96, "learned has rows from position 12 on"),
        (rp.LogScale(), 12, 96, "log_scale never acted at all"),
        (rp.LogScale(12), 12, 96, "log_scale never acted in training"),
        (rp.LogScale(12, shrink=True), 12, 96, ""),
        (rp.Window(96), 12, 96, "window never acted at all"),
        (rp.RoPE() + rp.ALiBi(), 12, 96, ""),
    ],
    ids=repr,
)
def test_what_is_said(scheme, trained, scored, said):
    found = reach.caveats(scheme, SIZES, trained, scored)
    assert len(found) == bool(said) and said in "".join(found)


def test_every_scheme_can_be_asked():
    for kind in SCHEMES.values():
        assert not any("rows" in line for line in reach.caveats(kind(), SIZES, 12, 12))


def test_a_language_model_says_it_beside_its_scores(tmp_path):
    changes = {"position.shaw.clip": 16, "data.segment_length": 12, "data.memory_length": 0}
    task = toy.make_task(tmp_path, **changes, **{"evaluation.contexts": (1, 8)})
    task.prepare()
    (said,) = caveats.sentences(caveats.of(task, task.folder, {}) | {"test_in_training": 0})
    assert "distances from 12 to 16" in said
