"""Clipped RoPE as a window and two causal attentions, against the per-pair formula."""

import dataclasses

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.core import far_keys
from tests.conformance import check, operands

SEGMENTS = np.array([[1] * 9 + [2] * 11 + [0] * 3, [0] * 2 + [3] * 21])
RESTARTING = np.array([[*range(9), *range(5, 16), 0, 0, 0], [0, 0, *range(21)]])
YARN = rp.RoPE(20, fraction=0.5, scaling="yarn", factor=4, train_length=64, clip=3)
slow = pytest.mark.slow


@dataclasses.dataclass(frozen=True)
class WithoutParameters(rp.OffsetBias):
    name = "without_parameters"

    def bias(self, params, offsets):
        return -(abs(offsets) ** 0.5)


@pytest.fixture
def splits(monkeypatch):
    """Lists the calls that are traced on the fast path."""
    calls, attend = [], far_keys.attend
    monkeypatch.setattr(far_keys, "attend", lambda inputs: calls.append(1) or attend(inputs))
    return calls


@pytest.mark.parametrize(
    ("scheme", "queries", "options"),
    [
        (rp.RoPE(clip=4), 23, {"causal": True}),
        pytest.param(YARN + rp.LogScale(4), 23, {"kv_segment_ids": SEGMENTS}, marks=slow),
        pytest.param(rp.RoPE(clip=2) + rp.Window(7), 10, {}, marks=slow),
        pytest.param(rp.RoPE(clip=21), 23, {}, marks=slow),
        pytest.param(rp.RoPE(clip=22), 1, {}, marks=slow),
        pytest.param(rp.RoPE(clip=6) + rp.Window(7), 5, {"causal": True}, marks=slow),
        *(
            pytest.param(
                rp.RoPE(clip=4),
                23,
                {"causal": True, "kv_segment_ids": SEGMENTS, "kv_positions": x},
                marks=slow,
            )
            for x in (RESTARTING, 2 * RESTARTING)
        ),
    ],
)
def test_outputs_and_gradients(scheme, queries, options, small_tiles, splits):
    check(scheme, operands(scheme, 2, queries, 23, 4, 8, kv_heads=2), "blockwise", **options)
    assert splits


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        (rp.RoPE(clip=4) + rp.ALiBi(), {}),
        (rp.RoPE(clip=4) + rp.Shaw(2), {}),
        (rp.RoPE(clip=4) + WithoutParameters(), {}),
        (rp.RoPE(clip=4), {"mask": np.ones((23, 23), bool)}),
        (rp.RoPE(clip=4), {"bias": np.ones(23)}),
        (rp.RoPE(clip=4), {"kv_positions": np.arange(23.0)[None]}),
        (rp.RoPE(clip=4), {"kv_positions": 2 * np.arange(23)[None]}),
        (rp.RoPE(clip=4), {"dropout_rate": 0.5, "dropout_key": jax.random.key(0)}),
    ],
)
def test_whatever_else_goes_by_pair_keeps_the_call_whole(scheme, options, splits):
    arrays = operands(scheme, 1, 23, 23, 2, 4)
    jax.eval_shape(
        lambda x: rp.attention(**x, scheme=scheme, implementation="blockwise", **options), arrays
    )
    assert not splits


@slow
@pytest.mark.optimised
def test_memory_is_linear_in_the_length():
    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 8, 64), np.float32)
        loss = lambda *xs: rp.attention(*xs, rp.RoPE(clip=1024), causal=True).sum()  # noqa: E731
        program = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporaries(65536) < 9 * temporaries(8192)
