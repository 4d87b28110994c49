"""What must not change the result, for every scheme: a cache, padding, packing and a shift."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from tests import oracle
from tests.conformance import REGISTERED, VARIANTS, assert_close, check, operands

pytestmark = pytest.mark.usefixtures("small_tiles")

SCHEMES = {name: scheme for name, scheme in REGISTERED.items() if scheme.in_attention}
SCHEMES |= {name: VARIANTS[name] for name in ("every-offset-term", "xl+rope+shaw")}
LENGTH, CAPACITY, HEADS, HEAD_DIM = 12, 16, 2, 8

every_scheme = pytest.mark.parametrize(
    ("scheme", "implementation"),
    [
        pytest.param(
            scheme,
            implementation,
            id=f"{name}-{implementation}",
            marks=() if implementation == "dense" or name == "shaw" else pytest.mark.slow,
        )
        for name, scheme in SCHEMES.items()
        for implementation in ("dense", "blockwise")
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
    for sizes in ([1] * LENGTH, [5, 1, 5, 1]):
        cache, outputs = rp.Cache.empty(2, CAPACITY, 1, HEAD_DIM), []
        for slots in np.split(np.arange(LENGTH), np.cumsum(sizes)[:-1]):
            qkv = {name: arrays[name][:, slots] for name in per_token(arrays)}
            out, cache = step(cache, arrays["params"], edges[:, slots], **qkv)
            outputs.append(out)
        assert_close(np.hstack(outputs), expected)


@every_scheme
def test_padded_and_packed_sequences_equal_the_same_alone(scheme, implementation):
    """The padding holds random numbers, which must reach neither the output nor a gradient."""
    spans = [(0, 5, 17), (1, 0, 12), (2, 0, 7), (2, 7, 15)]
    ids = np.zeros((3, 17), int)
    for number, (row, start, end) in enumerate(spans, 1):
        ids[row, start:end] = number
    arrays, edges = operands(scheme, 3, 17, 17, HEADS, HEAD_DIM), labels(3, 17, 17)
    out, gradients = check(scheme, arrays, implementation, kv_segment_ids=ids, edges=edges)

    out = np.asarray(out)
    for row, start, end in spans:
        alone = {name: arrays[name][row, None, start:end] for name in per_token(arrays)}
        alone["edges"] = edges[row, None, start:end, start:end]
        expected = oracle.attention(scheme=scheme, params=arrays["params"], **alone)
        assert_close(out[row, None, start:end], expected)
    for x in (out, *(gradients[name] for name in per_token(arrays))):
        assert not np.asarray(x)[ids == 0].any()


@every_scheme
def test_a_shift_changes_nothing_even_in_bfloat16(scheme, implementation):
    """bfloat16 cannot tell 256 from 257, nor float32 2**24 from its successor."""
    arrays = operands(scheme, 1, LENGTH, LENGTH, HEADS, HEAD_DIM)
    params, edges = arrays.pop("params"), labels(1, LENGTH, LENGTH)
    narrow = {name: x.astype(jnp.bfloat16) for name, x in arrays.items()}
    attend = jax.jit(
        functools.partial(rp.attention, scheme=scheme, edges=edges, implementation=implementation)
    )
    for qkv, tolerance in ((arrays, 2e-5), (narrow, 2e-2)):
        expected = oracle.attention(scheme=scheme, params=params, edges=edges, **qkv)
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
