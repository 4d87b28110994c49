"""A length split over four simulated devices, against the literal formula."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import relpos_jax as rp
from tests.conformance import VARIANTS, assert_close, check, operands, small

pytestmark = [pytest.mark.usefixtures("small_tiles"), pytest.mark.slow]

IDS = np.array([[1] * 13 + [2] * 52 + [0] * 15, [0] * 22 + [5] * 58])
PACKED = dict(causal=True, kv_segment_ids=IDS, dropout_rate=0.3, dropout_key=jax.random.key(0))
GAPPED = dict(kv_positions=np.random.default_rng(0).integers(1, 3, (2, 80)).cumsum(1))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def mesh(kind="Auto", **sizes):
    sizes = sizes or {"length": 4}
    types = (AxisType[kind],) * len(sizes)
    return jax.set_mesh(jax.make_mesh(tuple(sizes.values()), tuple(sizes), types))


@pytest.mark.parametrize(
    ("name", "implementation", "queries", "options"),
    [
        ("every-offset-term", "blockwise", 80, PACKED),
        slow("every-offset-term", "blockwise", 44, {}),
        slow("every-offset-term", "dense", 44, PACKED),
        slow("for-the-kernel", "blockwise", 80, PACKED),
        slow("shaw-beyond-length", "blockwise", 80, {}),
        slow("xl+rope+shaw", "auto", 80, GAPPED),
        slow("rope-clipped", "blockwise", 80, GAPPED),
        slow("shaw-per-head-uneven", "auto", 4, {"causal": True}),
    ],
)
def test_output_and_gradients_are_the_literal_formula(name, implementation, queries, options):
    arrays = operands(VARIANTS[name], 2, queries, 80, 2, 8, kv_heads=1)
    with mesh():
        check(VARIANTS[name], arrays, implementation, sequence_axis="length", **options)


def test_what_a_scheme_has_for_each_key_travels_even_if_a_device_has_just_one():
    scheme = rp.RoPE(clip=1) + small("deberta+forgetting") + rp.Window(2, first=1)
    with mesh():
        check(scheme, operands(scheme, 2, 4, 4, 2, 4), "dense", sequence_axis="length")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "implementation"),
    [("cuda", "blockwise"), ("cuda", "dense"), ("tpu", "blockwise")],
    indirect=["platform"],
)
def test_the_accelerators_forms_are_the_literal_formula(platform, implementation):
    scheme = rp.Shaw((23, 2))
    with mesh():
        check(scheme, operands(scheme, 2, 80, 80, 2, 4), implementation, sequence_axis="length")


@pytest.mark.parametrize("kind", ["Auto", slow("Explicit")])
def test_beside_a_split_batch_it_equals_one_device_and_gathers_no_keys(kind):
    scheme = rp.Shaw(3) + rp.RoPE()
    qkv = operands(scheme, 2, 80, 80, 3, 8)
    params = qkv.pop("params")

    def step(sequence_axis):
        def loss(qkv, params):
            out = rp.attention(
                **qkv, scheme=scheme, params=params, sequence_axis=sequence_axis, **PACKED
            )
            return (out**2).sum(), out

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))

    expected = step(None)(qkv, params)
    with mesh(kind, data=2, length=2):
        qkv = jax.device_put(qkv, P("data", "length"))
        compiled = step("length").lower(qkv, params).compile()
        assert_close(compiled(qkv, params), expected)
    # Whatever its layout, no array of floats on a device has the whole length.
    shapes = {
        x for dims in re.findall(r"f32\[([\d,]+)\]", compiled.as_text()) for x in dims.split(",")
    }
    assert "40" in shapes and "80" not in shapes


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (8, {"sequence_axis": "time"}, r"'time', but the mesh has the axes \('length',\)"),
        (8, {"implementation": "pallas_tpu"}, "does not support a length split"),
        (8, {"scheme": rp.StickBreaking(), "causal": True}, "cannot be used with a scan"),
        (6, {}, "6 tokens, which the 4 devices"),
        (8, {"mask": np.ones((8, 8), bool)}, "cannot be used with mask"),
        (8, {"return_weights": True}, "cannot be used with return_weights"),
        (8, {"cache": rp.Cache.empty(1, 8, 1, 2)}, "cannot be used with cache"),
    ],
)
def test_what_cannot_be_split_is_refused(length, options, message):
    x = np.ones((1, length, 1, 2), np.float32)
    with mesh(), pytest.raises(rp.InputError, match=message):
        rp.attention(x, x, x, **{"sequence_axis": "length"} | options)


def test_it_needs_a_mesh_whose_axis_is_not_split_yet():
    def attend(x):
        return rp.attention(x, x, x, sequence_axis="length")

    x = np.ones((1, 16, 1, 2), np.float32)
    with pytest.raises(rp.InputError, match="no mesh is set"):
        attend(x)
    split = jax.shard_map(attend, in_specs=P(None, "length"), out_specs=P(None, "length"))
    with mesh(), pytest.raises(rp.InputError, match="already split"):
        jax.eval_shape(split, x)
