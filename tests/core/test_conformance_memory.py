"""The size of compiled programs, forward and backward. Nothing here is run."""

import math
import re

import jax
import pytest

import relpos_jax as rp

pytestmark = pytest.mark.slow

HEADS, HEAD_DIM = 2, 32


def compiled(scheme, length, implementation):
    x = jax.ShapeDtypeStruct((1, length, HEADS, HEAD_DIM), "float32")
    params = jax.eval_shape(lambda: scheme.init(jax.random.key(0), HEADS, HEAD_DIM))

    def loss(qkv, params):
        return (rp.attention(*qkv, scheme, params, implementation=implementation) ** 2).sum()

    return jax.jit(jax.grad(loss, (0, 1))).lower([x] * 3, params).compile()


@pytest.mark.parametrize("scheme", [rp.Shaw(16), rp.TransformerXL()], ids=lambda s: s.name)
def test_dense_attention_holds_no_vector_per_pair(scheme):
    shapes = re.findall(r"f32\[([\d,]+)\]", compiled(scheme, 2048, "dense").as_text())
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    assert HEADS * 2048**2 <= largest < 2048**2 * HEAD_DIM / 4


@pytest.mark.parametrize(
    ("scheme", "implementation"),
    [
        (rp.Shaw(16), "blockwise"),
        pytest.param(rp.Shaw(16), "auto", marks=pytest.mark.slow),
        pytest.param(rp.T5Bias() + rp.ALiBi() + rp.RoPE(), "blockwise", marks=pytest.mark.slow),
        pytest.param(rp.TransformerXL(), "blockwise", marks=pytest.mark.slow),
    ],
)
def test_twice_the_length_takes_about_twice_the_memory(scheme, implementation):
    short, long = (
        compiled(scheme, length, implementation).memory_analysis().temp_size_in_bytes
        for length in (4096, 8192)
    )
    assert short < long < 2.3 * short
    assert long < HEADS * 8192**2 * 4 / 4, "a quarter of the float32 logits"


def test_the_fast_and_the_general_path_share_their_memory():
    """Under `jit`, segment ids may hide padding between tokens, so the program has both."""
    scheme, x = rp.Shaw(16), jax.ShapeDtypeStruct((1, 4096, 8, 64), "float32")
    params = jax.eval_shape(lambda: scheme.init(jax.random.key(0), 8, 64))

    def loss(qkv, params, ids):
        return (rp.attention(*qkv, scheme, params, causal=True, kv_segment_ids=ids) ** 2).sum()

    ids = jax.ShapeDtypeStruct((1, 4096), "int32")
    program = jax.jit(jax.grad(loss, (0, 1))).lower([x] * 3, params, ids).compile()
    # The fast path alone takes 57 MiB. One more copy of q, k or v would take 8.
    assert program.memory_analysis().temp_size_in_bytes < 70 * 2**20
