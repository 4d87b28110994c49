"""The real GPU compiler, on a machine that needs no GPU. Nothing here runs on one."""

import importlib.util

import jax
import jax.numpy as jnp
import pytest

from relpos_jax.diagnostics import gpu_compiler
from relpos_jax.errors import InputError
from relpos_jax.gpu_compiler import compile_for_gpu
from tests.gpu_compiling import in_child


def attend(scale, x):
    def loss(scale):
        q = (scale * x).astype(x.dtype)
        out = jax.nn.dot_product_attention(q, x, x, implementation="cudnn")
        return jnp.sin(out.astype(jnp.float32)).sum()

    return jax.grad(loss)(scale)


def double(_, x):
    return 2 * x


def compile_both():
    jnp.zeros(1)  # The compiler must also load once JAX is in use.
    found = []
    for topology, function, shape in [
        ("h100:16", attend, (16, 256, 2, 64)),
        ("a100", double, (8,)),
    ]:
        mesh, batch = gpu_compiler.gpu_mesh(topology), jax.ShapeDtypeStruct(shape, "bfloat16")
        program = compile_for_gpu(function, mesh, replicated=jnp.ones(()), batch=batch)
        found.append((mesh.size, mesh.devices[0].device_kind, program))
    return found


@pytest.mark.slow
@pytest.mark.gpu_compiler
def test_cudnn_and_collectives_compile():
    (many, hopper, attention), (one, ampere, _) = in_child(compile_both)
    assert (many, one) == (16, 1) and "H100" in hopper and "A100" in ampere
    assert "__cudnn$fmha" in attention.text and "all-reduce" in attention.text
    assert attention.argument_bytes == 4 + 256 * 2 * 64 * 2


@pytest.mark.parametrize(
    ("topology", "message"),
    [("v100:8", "one of a100, h100"), ("h100:0", "names no GPUs"), ("h100:12", "hosts of 8")],
)
def test_a_bad_topology_is_refused(topology, message):
    with pytest.raises(InputError, match=message):
        gpu_compiler.gpu_mesh(topology)


def test_a_missing_or_stale_compiler_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.delenv("RELPOS_GPU_COMPILER", raising=False)
    with pytest.raises(InputError, match=r"needs JAX's CUDA plugin.*pip install"):
        gpu_compiler.gpu_mesh()
    monkeypatch.setenv("RELPOS_GPU_COMPILER", str(tmp_path))
    (record := tmp_path / "jax_cuda13_plugin-0.7.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: jax-cuda13-plugin\nVersion: 0.7.0\n")
    with pytest.raises(InputError, match=r"0\.7\.0.*but jaxlib is"):
        gpu_compiler.gpu_mesh()
