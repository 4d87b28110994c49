"""Given positions take the fast paths if they are consecutive, and are never silently wrong."""

import functools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.core.sides import consecutive_rows
from relpos_jax.schemes import Side, counting
from tests import oracle
from tests.conformance import assert_close, check, operands, override

pytestmark = pytest.mark.usefixtures("small_tiles")

SCHEME = rp.Shaw(3) + rp.ALiBi()
IDS = np.array([[1] * 12 + [2] * 7, [0] * 3 + [4] * 16])
PACKED = np.array([[*range(12), *range(7)], [9, 9, 9, *range(100, 116)]])
GAPPED = PACKED + [[0], [1]] * (np.arange(19) > 10)
KERNELS = [pytest.param("pallas_tpu", marks=pytest.mark.slow)]


@pytest.fixture(params=[0, counting.BY_PAIRS], ids=["sorted", "by_pairs"])
def both_ways(request, monkeypatch):
    override(monkeypatch, counting, "BY_PAIRS", request.param)


@pytest.mark.parametrize("counted", [True, np.arange(9) % 3 > 0])
def test_hidden_segments_are_counted_as_by_hand(counted, both_ways):
    ids, counts = np.random.default_rng(0).integers(-1, 3, (20, 9)), np.broadcast_to(counted, 9)
    expected = [[(x != 0) * counts[:i][r[:i] == x].sum() for i, x in enumerate(r)] for r in ids]
    found = jax.jit(lambda ids: counting.count_earlier(ids, counted))(ids)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.usefixtures("both_ways")
@pytest.mark.parametrize("with_ids", [True, False])
def test_a_row_is_consecutive_if_every_pair_in_a_segment_has_the_offset_of_its_slots(with_ids):
    """The segments are in pieces and in no order, and the queries have positions of their own."""
    rng, slots = np.random.default_rng(0), [np.arange(3, 7), np.arange(7)]
    ids = [
        rng.integers(0, 3, (300, len(x))) if with_ids else np.ones((1, len(x)), int) for x in slots
    ]
    at = [x + 5 * i + (rng.random((300, len(x))) < 0.1) for x, i in zip(slots, ids, strict=True)]
    together = (ids[0][:, :, None] == ids[1][:, None]) & (ids[1][:, None] != 0)
    right = at[1][:, None] - at[0][:, :, None] == slots[1] - slots[0][:, None]

    def rows(at, ids):
        sides = zip(at, slots, ids if with_ids else [None] * 2, strict=True)
        return consecutive_rows(*(Side(None, *side) for side in sides))

    found = rows(at, ids)
    np.testing.assert_array_equal(jax.jit(rows)(at, ids), found)
    assert (right | ~together)[found].all()
    unmoved = np.hstack([a == x + 5 * i for a, x, i in zip(at, slots, ids, strict=True)]).all(1)
    assert found[unmoved].all() and 50 < found.sum() < 250


@pytest.mark.parametrize("positions", [PACKED, GAPPED], ids=["packed", "gapped"])
@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_both_branches_are_the_literal_formula(implementation, positions):
    arrays = operands(SCHEME, 2, 15, 19, 2, 4)
    ids = {"q_segment_ids": IDS[:, 4:], "kv_segment_ids": IDS}
    check(SCHEME, arrays, implementation, kv_positions=positions, **ids)


@pytest.mark.parametrize("implementation", KERNELS)
def test_a_kernel_takes_consecutive_rows_and_refuses_others_or_under_jit_gives_nan(implementation):
    arrays = operands(SCHEME, 2, 19, 19, 2, 4) | {"kv_segment_ids": IDS}
    attend = functools.partial(rp.attention, scheme=SCHEME, implementation=implementation)
    out = jax.jit(attend)(**arrays, kv_positions=GAPPED)
    assert_close(out[0], oracle.attention(scheme=SCHEME, **arrays, kv_positions=GAPPED)[0])
    assert np.isnan(out[1]).all()
    with pytest.raises(rp.InputError, match="not consecutive in each segment"):
        attend(**arrays, kv_positions=GAPPED)


@pytest.mark.slow
def test_a_kernel_takes_any_positions_that_only_rotate():
    arrays = operands(rp.RoPE(), 2, 19, 19, 2, 4)
    check(rp.RoPE(), arrays, "pallas", kv_positions=GAPPED, kv_segment_ids=IDS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "size"),
    [
        ("blockwise", 32),
        pytest.param("pallas_tpu", 512, marks=pytest.mark.slow),
    ],
)
def test_tiles_that_segments_hide_are_skipped(implementation, size):
    """A visited tile would spread its NaN, even with weights of 0."""
    arrays, slots = operands(SCHEME, 1, 3 * size, 3 * size, 1, 4), np.arange(3 * size)[None]
    arrays["v"][:, -size:] = np.nan

    def loss(qkv, ids, positions):
        options = dict(kv_segment_ids=ids, kv_positions=positions, implementation=implementation)
        return rp.attention(**qkv, scheme=SCHEME, params=arrays["params"], **options).sum()

    qkv = {name: arrays[name] for name in "qkv"}
    for gradient in jax.jit(jax.grad(loss))(qkv, slots // size + 1, slots % size).values():
        assert np.isfinite(gradient[:, :size]).all() and np.asarray(gradient[:, :size]).any()
