"""What must not change the result, for every scheme: a cache, padding, packing and a shift."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from tests import oracle
from tests.conformance import (
    IN_ATTENTION,
    VARIANTS,
    assert_close,
    causal_if_needed,
    check,
    operands,
)

pytestmark = pytest.mark.usefixtures("small_tiles")

SUMS = {name: VARIANTS[name] for name in ("every-offset-term", "every-hook", "every-scan")}
LENGTH, CAPACITY, HEADS, HEAD_DIM = 12, 16, 2, 8

every_scheme = pytest.mark.parametrize(
    ("scheme", "implementation"),
    [pytest.param(scheme, "dense", id=name) for name, scheme in IN_ATTENTION.items()]
    + [
        pytest.param(scheme, "blockwise", id=name, marks=pytest.mark.slow)
        for name, scheme in SUMS.items()
    ],
)


def per_token(arrays):
    return [name for name in arrays if name != "params"]


def labels(*shape):
    return np.random.default_rng(0).integers(0, 5, shape)


@every_scheme
def test_steps_of_any_size_through_a_cache_equal_one_causal_call(scheme, implementation):
    arrays = operands(scheme, 2, LENGTH, LENGTH, HEADS, HEAD_DIM, kv_heads=1)
    edges = labels(2, LENGTH, CAPACITY)

    @jax.jit
    def step(cache, params, edges, **qkv):
        options = dict(causal=True, edges=edges, cache=cache, implementation=implementation)
        return rp.attention(scheme=scheme, params=params, **qkv, **options)

    expected = oracle.attention(scheme=scheme, causal=True, edges=edges[..., :LENGTH], **arrays)
    cache, outputs = rp.Cache.empty(2, CAPACITY, 1, HEAD_DIM), []
    for slots in np.split(np.arange(LENGTH), [5, 6, 11]):
        qkv = {name: arrays[name][:, slots] for name in per_token(arrays)}
        out, cache = step(cache, arrays["params"], edges[:, slots], **qkv)
        outputs.append(out)
    assert_close(np.hstack(outputs), expected)


@every_scheme
def test_padded_and_packed_sequences_equal_the_same_alone(scheme, implementation):
    """The padding holds NaN, which must reach neither the output nor a gradient."""
    ids = np.array(
        [[0] * 5 + [1] * 12, [2] * 7 + [3] * 8 + [0] * 2, [1, 1, 0, 0, 2, 1] * 2 + [0] * 5]
    )
    arrays, edges = operands(scheme, 3, 17, 17, HEADS, HEAD_DIM), labels(3, 17, 17)
    for name in per_token(arrays):
        arrays[name][ids == 0] = np.nan
    options = {"scheme": scheme, **causal_if_needed(scheme)}

    def loss(arrays, ids):
        more = dict(kv_segment_ids=ids, edges=edges, implementation=implementation)
        out = rp.attention(**arrays, **options, **more)
        return (out**2).sum(), out

    gradients, out = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(arrays, ids))
    for row, segment in [(0, 1), (1, 2), (1, 3), (2, 1), (2, 2)]:
        own = ids[row] == segment
        alone = {name: arrays[name][row, own][None] for name in per_token(arrays)}
        alone["edges"] = edges[row, own][None, :, own]
        assert_close(
            out[row, own][None], oracle.attention(params=arrays["params"], **alone, **options)
        )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    for x in (out, *(gradients[name] for name in per_token(arrays))):
        assert not x[ids == 0].any()


@every_scheme
def test_a_shift_changes_nothing_even_in_bfloat16(scheme, implementation):
    """bfloat16 cannot tell 256 from 257, nor float32 2**24 from its successor."""
    arrays = operands(scheme, 1, LENGTH, LENGTH, HEADS, HEAD_DIM)
    params, edges = arrays.pop("params"), labels(1, LENGTH, LENGTH)
    narrow = {name: x.astype(jnp.bfloat16) for name, x in arrays.items()}
    options = {"scheme": scheme, "edges": edges, **causal_if_needed(scheme)}
    attend = jax.jit(functools.partial(rp.attention, implementation=implementation, **options))
    for qkv, tolerance in ((arrays, 2e-5), (narrow, 2e-2)):
        expected = oracle.attention(params=params, **options, **qkv)
        for shift in (
            (-5, 100, 2**20, 2**30) if all(x.shift_invariant for x in scheme.parts) else (0,)
        ):
            out = attend(params=params, kv_positions=shift + np.arange(LENGTH)[None], **qkv)
            assert out.dtype == qkv["q"].dtype
            assert_close(out, expected, tolerance)


@pytest.mark.parametrize(
    "implementation",
    [
        "dense",
        "blockwise",
        pytest.param("pallas", marks=pytest.mark.slow),
    ],
)
def test_bfloat16_gradients_with_float32_tables_and_a_row_that_sees_nothing(implementation):
    scheme = VARIANTS["every-offset-term"]
    arrays = operands(scheme, 2, 19, 19, HEADS, HEAD_DIM)
    arrays |= {name: arrays[name].astype(jnp.bfloat16) for name in "qkv"}
    ids = np.array([[1] * 16 + [0] * 3, [0] * 19])
    out, gradients = check(scheme, arrays, implementation, 2e-2, kv_segment_ids=ids)
    assert not np.asarray(out)[1].any()
    for gradient in jax.tree.leaves(gradients["params"]):
        assert gradient.dtype == np.float32 and np.asarray(gradient).any()


def test_returned_weights_are_those_before_dropout():
    scheme = VARIANTS["every-offset-term"]
    arrays = operands(scheme, 2, 5, 9, HEADS, HEAD_DIM)
    attend = functools.partial(rp.attention, scheme=scheme, causal=True, return_weights=True)
    _, weights = jax.jit(functools.partial(attend, dropout_rate=0.5))(
        dropout_key=jax.random.key(0), **arrays
    )
    _, expected = oracle.attention(scheme=scheme, causal=True, return_weights=True, **arrays)
    assert_close(weights, expected)
