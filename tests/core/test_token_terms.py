"""A bias, real positions and grids in `rp.attention`, and what its newer terms cost in memory."""

import functools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.schemes import from_config
from tests import oracle
from tests.conformance import assert_close, assert_gradients, check, operands

both = pytest.mark.parametrize(
    "implementation", ["dense", pytest.param("blockwise", marks=pytest.mark.slow)]
)


def softmax_attention(q, k, v, bias):
    logits = np.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5 + bias
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)


@both
@pytest.mark.parametrize("shape", [(2, 3, 11, 19), pytest.param((19,), marks=pytest.mark.slow)])
def test_a_bias_is_added_to_the_logits_and_gets_its_gradient(implementation, shape, small_tiles):
    arrays = operands(rp.NoPE(), 2, 11, 19, 3, 4)
    del arrays["params"]
    arrays["bias"] = np.random.default_rng(1).standard_normal(shape, np.float32)

    def loss(arrays):
        return (rp.attention(**arrays, implementation=implementation) ** 2).sum()

    def literal(arrays):
        return (softmax_attention(**arrays) ** 2).sum()

    value, gradients = jax.jit(jax.value_and_grad(loss))(arrays)
    assert_close(value, literal(oracle.float64(arrays)))
    assert_gradients(gradients, literal, arrays)


@both
def test_unix_times_are_exact_with_and_without_a_cache(implementation, small_tiles):
    """In float32 these twenty times are all one number."""
    elapsed = np.random.default_rng(0).random((2, 20)).cumsum(1)
    scheme = rp.RoPE(100) + rp.ALiBi()
    arrays = operands(scheme, 2, 20, 20, 2, 8)
    expected = oracle.attention(scheme=scheme, causal=True, kv_positions=elapsed, **arrays)
    times = rp.Times.of(1_800_000_000 + elapsed)
    attend = jax.jit(
        functools.partial(rp.attention, scheme=scheme, causal=True, implementation=implementation)
    )
    assert_close(attend(**arrays, kv_positions=times), expected)

    cache, outputs = rp.Cache.empty(2, 24, 2, 8), []
    for start in (0, 10):
        step = {**{name: arrays[name] for name in "qkv"}, "kv_positions": times}
        step = jax.tree.map(lambda x, start=start: x[:, start : start + 10], step)
        out, cache = attend(**step, cache=cache)
        outputs.append(out)
    assert_close(np.hstack(outputs), expected)


def test_times_that_float32_has_rounded_are_refused_or_give_nan():
    x, times = np.ones((1, 2, 1, 2), np.float32), np.float32([[1.8e9, 1.8e9 + 1]])
    attend = functools.partial(rp.attention, x, x, x, rp.RoPE())
    with pytest.raises(rp.InputError, match="give float64 seconds, outside jit"):
        attend(kv_positions=times)
    assert np.isnan(jax.jit(attend)(kv_positions=times)).all()
    with pytest.raises(rp.InputError, match="bfloat16 ones must be under 256"):
        rp.Times.of(np.array([[1001]], jax.numpy.bfloat16))


def test_forgetting_keeps_to_its_segment_and_to_self_attention():
    scheme, ids = rp.Forgetting(initial_bias=0), np.array([[1, 1, 2, 2, 1, 1]])
    arrays = operands(scheme, 1, 6, 6, 2, 4)
    alone = {name: x if name == "params" else x[:, ids[0] == 1] for name, x in arrays.items()}
    attend = jax.jit(functools.partial(rp.attention, scheme=scheme))
    out = attend(**arrays, kv_segment_ids=ids)
    assert_close(out[:, ids[0] == 1], oracle.attention(scheme=scheme, **alone))
    assert np.isnan(attend(**arrays, q_inputs=arrays["kv_inputs"][:, ::-1])).all()


@both
def test_cells_of_a_grid_in_any_order(implementation, small_tiles):
    scheme = rp.GridShaw(4, 5, per_head=True) + rp.AxialRoPE(5)
    arrays, order = operands(scheme, 1, 20, 20, 2, 8), np.random.default_rng(0).permutation(20)
    in_order, _ = check(scheme, arrays, implementation)
    cells = np.stack(np.divmod(order, 5), -1)[None]
    attend = functools.partial(rp.attention, scheme=scheme, implementation=implementation)
    shuffled = {name: arrays[name][:, order] for name in "qkv"}
    out = jax.jit(attend)(**shuffled, params=arrays["params"], kv_positions=cells)
    assert_close(out, in_order[:, order])


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        (rp.Shaw(2), {"kv_positions": np.zeros((1, 4))}, "Shaw"),
        (rp.RoPE(), {"kv_positions": np.zeros((1, 4, 2), int)}, "RoPE"),
        (
            rp.RoPE(),
            {"q_positions": np.zeros((1, 4), int), "kv_positions": np.zeros((1, 4))},
            "different kinds",
        ),
        (rp.Forgetting(), {"kv_inputs": None}, "kv_inputs"),
        (rp.Shaw(2), {"bias": np.zeros((3, 4))}, "bias"),
        (rp.Shaw(2), {"bias": np.zeros((4, 4)), "implementation": "pallas"}, "bias"),
        (rp.PerLayer([rp.RoPE(), rp.NoPE()]), {}, "for_layer"),
    ],
)
def test_what_a_scheme_cannot_take_is_named(scheme, options, message):
    with pytest.raises(rp.InputError, match=message):
        rp.attention(scheme=scheme, **operands(scheme, 1, 4, 4, 2, 4) | options)


def test_a_token_beyond_the_grid_never_gives_a_number():
    arrays = operands(rp.GridShaw(2, 2), 1, 6, 6, 1, 4)
    attend = functools.partial(rp.attention, scheme=rp.GridShaw(2, 2))
    with pytest.raises(rp.InputError, match="raise the grid's height or width"):
        attend(**arrays)
    assert np.isnan(jax.jit(attend)(**arrays)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        "inkling+deberta+log_scale+window+axial_rope",
        "fire+forgetting+rope+grid",
        "cope+stick_breaking+pope+soft_cap",
        "xpos+stepped_scale+grid_bias(height=256, width=256, prefix=1)",
    ],
)
def test_memory_is_linear(names):
    options = {"rope": {"clip": 64}, "grid": {"height": 256, "width": 256}}
    scheme = from_config({"scheme": names, **options})

    def temporary_bytes(length):
        def loss(arrays):
            return rp.attention(scheme=scheme, causal=True, **arrays).sum()

        program = jax.jit(jax.grad(loss)).lower(operands(scheme, 1, length, length, 1, 8))
        return program.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(65536) < 4.5 * temporary_bytes(16384)
