"""Programs lowered for a TPU and for CUDA. This needs neither a chip nor its compiler."""

import functools
import math
import re

import jax
import numpy as np
import pytest
from etils import epath

from relpos_jax import config, tasks
from relpos_jax.training.devices import PLACEMENTS
from relpos_jax.training.step import initial_state, train_step
from tests.core.test_tpu_compile import training_step

pytestmark = pytest.mark.slow


def lowered(function, *arguments, platforms):
    traced = function.trace(*arguments)
    return [traced.lower(lowering_platforms=(name,)).as_text() for name in platforms]


def attention(implementation, length, platforms, **case):
    step, *arguments = training_step(implementation, shape=(2, length, 2, 64), **case)
    return lowered(jax.jit(step), *arguments, platforms=platforms)


def most_look_ups(text):
    """The largest number of indices in one gather or scatter."""
    pattern = r'(?s)"stablehlo\.(?:gather|scatter)".*? : \(tensor<\w+>, tensor<(\w+)>'
    # The last axis holds one index's coordinates, and the dtype follows it.
    shapes = [found.split("x")[:-2] for found in re.findall(pattern, text)]
    return max((math.prod(map(int, shape)) for shape in shapes), default=0)


CASES = {
    "shaw": dict(scheme="shaw"),
    "t5": dict(scheme="t5", causal=True),
    "positions": dict(scheme="shaw", ids=["kv_positions"]),
    "graph": dict(scheme="graph"),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("implementation", "length"), [("auto", 32), ("auto", 255), ("dense", 128), ("blockwise", 384)]
)
def test_attention_gathers_per_element_on_a_cpu_but_not_on_a_tpu(implementation, length, case):
    tpu, cpu = attention(implementation, length, ["tpu", "cpu"], **CASES[case])
    assert "dot_general" in tpu
    # T5 looks up its bias once for each of 183 offsets.
    assert most_look_ups(tpu) < 200 < most_look_ups(cpu)


@pytest.mark.parametrize("scheme", ["shaw", "t5", "alibi", "xl", "sum"])
def test_the_kernel_is_three_calls_on_a_tpu(scheme):
    (text,) = attention("pallas", 1000, ["tpu"], scheme=scheme, causal=True, ids=["kv_segment_ids"])
    assert text.count("@tpu_custom_call") == 3
    assert most_look_ups(text) <= 2 * 1000, "one for each token"


def test_auto_is_three_calls_of_splash_and_no_loop_on_a_tpu():
    (text,) = attention("auto", 1000, ["tpu"], causal=True)
    assert text.count("@tpu_custom_call") == 3 and "splash" in text
    assert "stablehlo.while" not in text and not most_look_ups(text)


@pytest.mark.parametrize("implementation", ["auto", "dense", "blockwise"])
def test_attention_lowers_for_cuda(implementation):
    (text,) = attention(implementation, 256, ["cuda"], causal=True)
    assert "dot_general" in text


@pytest.mark.parametrize("parallel", ["jit", "fsdp"])
def test_a_training_step_on_four_tpu_chips_gathers_only_per_token(parallel, tmp_path):
    small = {"model.num_layers": 1, "data.batch_tokens": 1024}
    settings = config.load("wmt_base", small)
    task = tasks.find(settings.task)(settings, epath.Path(tmp_path))
    (batch,) = task.sketch()
    state = jax.eval_shape(functools.partial(initial_state, task, settings), jax.random.key(0))
    placement = PLACEMENTS[parallel](jax.devices())
    step = placement.compile(functools.partial(train_step, task, settings))
    rows, length = batch["source"].shape
    inputs = placement.split((batch, np.arange(rows)))
    tpu, cpu = lowered(step, state, None, *inputs, platforms=["tpu", "cpu"])
    assert "mhlo.num_partitions = 4" in tpu
    assert "splash_mha_fwd" in tpu and "splash_mha_dkv" in tpu and "splash" not in cpu
    assert any("dot_general" in line and "bf16" in line for line in tpu.splitlines())
    assert most_look_ups(tpu) == rows * length
