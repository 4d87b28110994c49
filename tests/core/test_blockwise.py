"""The labels and slabs of blockwise attention, and when "auto" takes it."""

import itertools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.core.backends import blockwise
from relpos_jax.core.backends.labels import WIDE_BAND, AnyLabels, Band
from tests import oracle
from tests.conformance import assert_close, check, operands, override

slow = pytest.mark.slow
AT = np.array([[0, 1, 3, 4, 9]])


@pytest.mark.parametrize("platform", ["cpu", "tpu"], indirect=True)
@pytest.mark.parametrize(
    ("queries", "keys", "count"), [(5, 9, 5), (4, 3, 5), (4, 3, 7), (3, 4, 2), (3, 4, WIDE_BAND)]
)
def test_a_band_is_its_labels_at_every_corner(platform, queries, keys, count):
    rng = np.random.default_rng(0)
    by_key, by_label = (rng.standard_normal((2, 3, queries, n), np.float32) for n in (keys, count))

    @jax.jit
    def both_ways(corner, labels, by_key, by_label):
        kinds = Band(corner, count), AnyLabels(labels[None], count)
        return [(kind.add(by_key, by_label), kind.pool(by_key)) for kind in kinds]

    own = rng.standard_normal((2, 3, keys, count), np.float32)
    of_keys = jax.jit(lambda corner, *arrays: Band(corner, count).of_keys(*arrays))
    for corner in range(-keys - count - 2, queries + count + 2, 1 + count // 20):
        labels = np.clip(corner + np.arange(keys) - np.arange(queries)[:, None], 0, count - 1)
        added, pooled = by_key.copy(), np.zeros_like(by_label)
        for i, j in itertools.product(range(queries), range(keys)):
            added[..., i, j] += by_label[..., i, labels[i, j]]
            pooled[..., i, labels[i, j]] += by_key[..., i, j]
        assert_close(both_ways(corner, labels, by_key, by_label), [(added, pooled)] * 2)
        assert_close(of_keys(corner, by_key, own), own[..., np.arange(keys), labels])


@pytest.mark.parametrize("length", [200, pytest.param(400, marks=slow)])
def test_a_second_call_outside_jit_compiles_nothing(length, caplog):
    class Falling(rp.schemes.OffsetBias):
        name = "falling"

        def bias(self, params, offsets):
            return -abs(offsets)

    scheme, x = Falling(), np.ones((1, length, 1, 2), np.float32)

    def compilations():
        caplog.clear()
        with jax.log_compiles():
            rp.attention(x, x, x, scheme)
        return caplog.text.count("Compiling")

    assert compilations()
    assert not compilations()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("logits", "kv_heads"), [(200, 4), (100, 2), (200, 2), pytest.param(800, 2, marks=slow)]
)
def test_slabs_of_heads_or_rows_are_the_literal_formula(monkeypatch, logits, kv_heads):
    """These sizes give slabs of two heads, half a group, one group, and two whole rows."""
    override(monkeypatch, blockwise, "SLAB_LOGITS", logits)
    scheme, rng = rp.Shaw(3, per_head=True) + rp.ALiBi(), np.random.default_rng(0)
    check(
        scheme,
        operands(scheme, 4, 10, 10, 4, 8, kv_heads),
        "blockwise",
        mask=rng.random((4, 4, 10, 10)) < 0.8,
        kv_segment_ids=np.sort(rng.integers(0, 3, (4, 10))),
        dropout_rate=0.2,
        dropout_key=jax.random.key(0),
    )


def test_float64_tables_serve_float32_inputs(small_tiles):
    scheme = rp.TransformerXL() + rp.Shaw(2)
    arrays = operands(scheme, 1, 12, 12, 2, 4)
    arrays["params"] = jax.tree.map(np.float64, arrays["params"])
    with jax.enable_x64():
        check(scheme, arrays, "blockwise")


def test_tables_may_be_numpy_arrays():
    scheme = rp.Shaw(2)
    params, qkv = (x := operands(scheme, 1, 5, 5, 2, 4)).pop("params"), x
    attend = jax.jit(lambda x: rp.attention(**x, scheme=scheme, params=params, kv_positions=AT))
    assert_close(
        attend(qkv), oracle.attention(**qkv, scheme=scheme, params=params, kv_positions=AT)
    )


@pytest.mark.parametrize(("length", "loops"), [(256, ""), (300, "cpu"), (400, "cpu tpu")])
def test_auto_chooses_by_length_and_platform(length, loops):
    x = jax.ShapeDtypeStruct((2, length, 8, 4), "float32")
    mask = np.arange(length) > 0  # which no flash kernel takes
    traced = jax.jit(lambda x: rp.attention(x, x, x, mask=mask)).trace(x)
    for name in ("cpu", "tpu"):
        assert ("while" in traced.lower(lowering_platforms=(name,)).as_text()) == (name in loops)


@pytest.mark.slow
def test_auto_is_the_literal_formula_where_the_platform_decides():
    scheme = rp.Shaw(5)
    check(scheme, operands(scheme, 1, 170, 170, 2, 4), "auto")


def test_a_label_that_no_pair_has_gets_exactly_no_gradient(small_tiles):
    """Adam would blow rounding noise up, and move rows that a longer input needs later."""
    scheme, ids = rp.Shaw(4), (np.arange(24) // 3 + 1)[None]
    _, gradients = check(scheme, operands(scheme, 1, 24, 24, 1, 8), "blockwise", kv_segment_ids=ids)
    for table in gradients["params"].values():
        assert np.asarray(table).any((1, 2)).tolist() == [False] * 2 + [True] * 5 + [False] * 2
