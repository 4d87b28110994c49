"""The schemes that change positions in training, and the table of learned positions."""

import itertools

import jax
import numpy as np
import pytest
import scipy.stats

import relpos_jax as rp

DRAWS = 6000
SEGMENTS = np.array([0, 4, 4, 4, 2, 2, 0])
POSITIONS = np.array([0, 0, 1, 2, 0, 1, 0])


def draw(scheme):
    positions, ids = (np.tile(x, (DRAWS, 1)) for x in (POSITIONS, SEGMENTS))
    run = jax.jit(lambda key: scheme.reposition(positions, ids, jax.random.split(key, DRAWS)))
    return np.asarray(run(jax.random.key(0)))


def assert_uniform(rows, outcomes):
    seen, counts = np.unique(rows, axis=0, return_counts=True)
    assert list(map(tuple, seen)) == list(outcomes)
    assert scipy.stats.chisquare(counts).pvalue > 1e-3


def test_shape_moves_each_segment_by_its_own_uniform_offset():
    offsets = draw(rp.SHAPE(3)) - POSITIONS
    assert (offsets[:, 1:4] == offsets[:, 1:2]).all() and (offsets[:, 4] == offsets[:, 5]).all()
    assert_uniform(offsets[:, [1, 4]], itertools.product(range(4), repeat=2))


def test_random_positions_are_a_uniform_sorted_subset_for_each_segment():
    positions = draw(rp.RandomPositions(5, eval_length=5))
    subsets = itertools.product(*(itertools.combinations(range(5), n) for n in (3, 2)))
    assert_uniform(positions[:, 1:6], (first + second for first, second in subsets))
    assert positions.min() == 0 and positions.max() == 4


@pytest.mark.parametrize(
    ("scheme", "limit"),
    [
        (rp.Sinusoidal() + rp.SHAPE(100), None),
        (rp.Learned(8) + rp.Shaw(2), 8),
        (rp.Learned(8) + rp.SHAPE(3), 5),
        (rp.SHAPE(1, eval_offset=6) + rp.Learned(8), 2),
        (rp.RoPE() + rp.RandomPositions(8, eval_length=4), 8),
        (rp.Learned(8) + rp.RandomPositions(8, eval_length=4), 4),
    ],
)
def test_length_limits(scheme, limit):
    assert scheme.length_limit == limit
    scheme.check_length(limit or 10**9)
    if limit:
        with pytest.raises(rp.InputError, match=f"{limit} tokens, but {limit + 1} are needed"):
            scheme.check_length(limit + 1)


@pytest.mark.parametrize("position", [8, -1])
def test_a_learned_position_out_of_range_raises_or_under_jit_is_nan(position):
    params = {"embedding": np.arange(8, dtype=np.float32)[:, None]}
    positions = np.array([[7, position]])
    with pytest.raises(rp.InputError, match=f"positions holds {position}, outside 0 to 7"):
        rp.Learned(8).embed(params, positions, 1)
    out = jax.jit(lambda positions: rp.Learned(8).embed(params, positions, 1))(positions)
    np.testing.assert_array_equal(np.ravel(out), [7, np.nan])
