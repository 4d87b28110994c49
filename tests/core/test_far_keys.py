"""Clipped RoPE costs what plain attention costs, where its far keys can be split off."""

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests.conformance import check, operands

SEGMENTS = np.array([[1] * 9 + [2] * 11 + [0] * 3, [0] * 2 + [3] * 21])
RESTARTING = np.array([[*range(9), *range(5, 16), 0, 0, 0], [0, 0, *range(21)]])


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 2])
def test_positions_that_jit_hides_choose_the_path_when_running(step, small_tiles):
    scheme = rp.RoPE(clip=4)
    options = {"causal": True, "kv_segment_ids": SEGMENTS, "kv_positions": step * RESTARTING}
    check(scheme, operands(scheme, 2, 23, 23, 4, 8, kv_heads=2), "blockwise", **options)


def test_no_pair_is_multiplied_more_than_once():
    def products(**options):
        def attend(x):
            return rp.attention(x, x, x, rp.RoPE(clip=4), causal=True, **options)

        x = jax.ShapeDtypeStruct((1, 2000, 1, 8), np.float32)
        return jax.jit(attend).lower(x).as_text().count("dot_general")

    # Two plain attentions, against one with three products for the logits.
    assert products() == 2 * 2
    assert products(mask=np.ones(2000, bool)) > 4
