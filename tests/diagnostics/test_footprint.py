"""`--compile_for`. A compiler changes the process that loads it, so the command runs in its own."""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

from relpos_jax.diagnostics import footprint, gpu_compiler, tpu_compiler
from relpos_jax.errors import InputError
from tests.core.test_tpu_compile import without_network
from tests.training import toy


class Wide(toy.Toy):
    """1 GiB of parameters, and no data."""

    def sketch(self):
        return [{"x": np.broadcast_to(np.float32(0), (int(self.config.data.words), 2**14))}]

    def prepare(self):
        raise AssertionError

    def init(self, key):
        return {"kernel": jax.numpy.zeros((2**14, 2**14))}

    def loss(self, params, batch, carry, keys):
        return jax.numpy.tanh(batch["x"] @ params["kernel"]).sum(), len(keys), None


def figures(report):
    return {name: float(size) for name, size in re.findall(r"(?m)^  (\D+?) +([\d.]+)$", report)}


def compile_for(topology, *flags):
    command = [sys.executable, "-m", "experiments.train", f"--compile_for={topology}", *flags]
    return subprocess.run([*without_network(), *command], capture_output=True, text=True)


@pytest.fixture
def cpus(monkeypatch):
    monkeypatch.setattr(tpu_compiler, "tpu_mesh", lambda _: jax.make_mesh((4,), ("batch",)))
    monkeypatch.setattr(gpu_compiler, "gpu_mesh", tpu_compiler.tpu_mesh)


@pytest.mark.parametrize(("parallel", "share"), [("jit", 1), ("fsdp", 0.25)])
def test_the_figures_are_for_one_chip(cpus, parallel, share):
    config = toy.configure({"task": f"{__name__}:Wide", "data.words": "5"}, parallel=parallel)
    found = figures(footprint.report(config, "v5e:2x2"))
    assert (found["parameters"], found["optimiser state"]) == (share, 2 * share)
    assert found["in all"] == pytest.approx(3 * share + found["temporaries"], abs=0.011)


def test_a_task_with_no_sketch_has_its_data_read_and_each_shape_compiled(cpus):
    report = footprint.report(toy.configure({"data.carry": True}, accumulate=2), "v5e:2x2")
    assert re.findall(r"batches of (.*):", report) == ["(6, 9)", "(6, 5)"]
    with pytest.raises(InputError, match="cannot compile pmap"):
        footprint.report(toy.configure(parallel="pmap"), "v5e:2x2")


def test_a_step_must_fit_the_share_of_a_gpu_that_jax_takes(cpus, monkeypatch):
    config = toy.configure({"task": f"{__name__}:Wide", "data.words": "5"})
    assert "step fits" in footprint.report(config, "a100:4")
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.03")  # Less than the 3 GiB of state.
    with pytest.raises(InputError, match=r"(?s)not fit on a100:4.*takes 2\.37 GiB.*accumulate"):
        footprint.report(config, "a100:4")
    with pytest.raises(InputError, match="'v100:4' names no GPUs"):
        footprint.report(config, "v100:4")


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.libtpu
def test_a_step_that_does_not_fit_is_an_error_with_remedies():
    flags = ["--config.task=tests.diagnostics.test_footprint:Wide", f"--config.data.words={2**20}"]
    done = compile_for("v5e:2x2", f"--config={toy.__file__}", *flags)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"(?s)does not fit on v5e:2x2.*hbm.*train\.accumulate", done.stderr.lower())


@pytest.mark.slow
@pytest.mark.first
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("topology", "devices", "gib", "layers"),
    [
        pytest.param("v5e:2x2", "4 x TPU", 16, 6, marks=pytest.mark.libtpu),
        pytest.param("h100:8", "8 x NVIDIA H100", 60, 1, marks=pytest.mark.gpu_compiler),
    ],
)
def test_wmt_big_fits(monkeypatch, topology, devices, gib, layers):
    """Each of its six layers takes half a minute to compile. An H100 has room for six steps of one
    layer, which need more than one step of six, since each has its own embedding and logits."""
    if "TPU" in devices:
        monkeypatch.setenv("JAX_EXEC_TIME_OPTIMIZATION_EFFORT", "-1")  # See docs/tpu.md.
    done = compile_for(topology, "--config=wmt_big", f"--config.model.num_layers={layers}")
    assert done.returncode == 0, done.stderr
    assert devices in done.stdout
    kernel = "splash" if "TPU" in devices else "cudnn"
    assert f"Attention with shaw, causal, bfloat16, 256 x 256 tokens: {kernel}" in done.stdout
    count = int(done.stdout.split()[0].replace(",", ""))
    matrices = 32_768 * 1024 + layers * (12 + 16) * 1024**2
    assert matrices < count < 1.002 * matrices
    found = figures(done.stdout)
    assert found["parameters"] == pytest.approx(4 * count / 2**30, abs=0.01)
    assert 3 * found["parameters"] < found["in all"] < gib * layers / 6
