"""What the trainer says and checks of attention. cuDNN is emulated."""

import logging

import jax
import jax.numpy as jnp
import pytest

import relpos_jax as rp
from relpos_jax.errors import RunError
from relpos_jax.training import attention_checks
from tests import emulated_cudnn


def take_two_steps(scheme, platform, length, **options):
    """The step itself is only traced, which is all that the checks go by."""

    def step():
        def attend(x):
            params = scheme.init(jax.random.key(0), 4, 16)
            ids = jnp.ones((1, length), int)
            kv = x[:, :, :2]
            return rp.attention(x, kv, kv, scheme, params, kv_segment_ids=ids, **options)

        return jax.eval_shape(attend, jax.ShapeDtypeStruct((1, length, 4, 16), "bfloat16"))

    watched = attention_checks.watched(step, platform)
    assert watched().shape == watched().shape


def test_each_kind_of_attention_is_named_once(caplog):
    with caplog.at_level(logging.INFO, "relpos_jax"):
        take_two_steps(rp.Shaw(2), "cpu", 8)
    assert caplog.messages == [
        "Attention with shaw, bfloat16, 8 x 8 tokens: dense (there is no flash kernel for a CPU)."
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "backend"),
    [
        (rp.Shaw(0) + rp.RoPE(clip=900) + rp.Window(2000), "cudnn"),
        (rp.T5Bias() + rp.Shaw(40, per_head=True) + rp.DeBERTa() + rp.ALiBi(), "blockwise"),
    ],
)
def test_a_right_back_end_passes(scheme, backend, caplog):
    with emulated_cudnn.as_on_a_gpu(), caplog.at_level(logging.INFO, "relpos_jax"):
        take_two_steps(scheme, "cuda", 8192, causal=True)
    assert f"tokens: {backend}" in caplog.text


@pytest.mark.slow
def test_a_kernel_that_ignores_the_output_that_it_is_handed_stops_the_run():
    with emulated_cudnn.as_on_a_gpu():
        take_two_steps(rp.Shaw(16), "cuda", 512, causal=True)
        with (
            emulated_cudnn.with_its_own_output(),
            pytest.raises(
                RunError, match=r"'cudnn' attention differs .* by \d\d+% in the gradient of k"
            ),
        ):
            take_two_steps(rp.Shaw(16), "cuda", 512, causal=True)
