"""Attention under the real TPU compiler. Nothing here runs on a TPU.

libtpu changes the process that loads it, so each test runs this file as a script to compile.
"""

import dataclasses
import functools
import importlib.metadata
import json
import math
import os
import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import relpos_jax as rp
from relpos_jax.diagnostics import programs, tpu_compiler
from relpos_jax.errors import InputError

SCHEMES = {
    "shaw": rp.Shaw(clip=16),
    "t5": rp.T5Bias(),
    "alibi": rp.ALiBi(),
    "xl": rp.TransformerXL(clamp=400),
    "unclamped": rp.TransformerXL(),
    "graph": rp.Graph(9),
    "sum": rp.RoPE() + rp.Shaw(clip=(200, 3), per_head=True) + rp.T5Bias() + rp.ALiBi(),
}
GIB = 2**30
slow, libtpu = pytest.mark.slow, pytest.mark.libtpu
pytestmark = pytest.mark.optimised


def training_step(
    implementation, scheme="shaw", shape=(1, 1024, 8, 64), dtype="bfloat16", causal=False, ids=()
):
    """Returns attention's loss-and-gradients function, and the shapes of its two arguments."""
    scheme = SCHEMES[scheme]
    batch = dict.fromkeys("qkv", jax.ShapeDtypeStruct(shape, dtype))
    batch |= dict.fromkeys(ids, jax.ShapeDtypeStruct(shape[:2], jnp.int32))
    if isinstance(scheme, rp.Graph):
        ids, batch["edges"] = (*ids, "edges"), jax.ShapeDtypeStruct((*shape[:2], shape[1]), "i4")

    def step(params, batch):
        def loss(params, qkv):
            options = {name: batch[name] for name in ids} | {"implementation": implementation}
            out = rp.attention(*qkv, scheme, params, causal=causal, **options)
            return jnp.square(out.astype(jnp.float32)).sum()

        return jax.value_and_grad(loss, (0, 1))(params, [batch[name] for name in "qkv"])

    return step, jax.eval_shape(lambda: scheme.init(jax.random.key(0), *shape[2:])), batch


def gather_step():
    def step(table, labels):
        return jnp.take_along_axis(table, labels, -1)

    return step, jax.ShapeDtypeStruct((256, 33), "float32"), jax.ShapeDtypeStruct((256, 256), "i4")


def compile_here(chips=1, topology="v5e:2x2", **case):
    step, params, batch = training_step(**case) if case else gather_step()
    mesh = tpu_compiler.tpu_mesh(topology, chips)
    return programs.compile_for(step, mesh, replicated=params, batch=batch)


@functools.cache
def without_network():
    """A command prefix that leaves libtpu no network at all, where the system allows one."""
    prefix = ["unshare", "-n"]
    if (
        shutil.which("unshare")
        and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    ):
        return prefix
    return []


def compiled(*cases):
    settings = dict(TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="0")
    command = [*without_network(), sys.executable, "-P", __file__, json.dumps(cases)]
    child = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-4000:]
    return [programs.Program(**fields) for fields in json.loads(child.stdout)]


def kernels(program):
    return program.text.count('custom_call_target="tpu_custom_call"')


def large_gathers(program):
    """Gathers and scatters with a result larger than any table, such as T5's bias by offset."""
    found = re.findall(r"= \w+\[([\d,]+)\]\S* (gather|scatter)\(", program.text)
    return [(op, shape) for shape, op in found if math.prod(map(int, shape.split(","))) > 4096]


@libtpu
def test_the_kernel_compiles_for_each_scheme_and_splits_the_batch():
    options = dict(implementation="pallas", chips=4, shape=(4, 1000, 8, 64))
    for program in compiled(
        dict(options, scheme="shaw", ids=["kv_segment_ids"]),
        dict(options, scheme="t5"),
        dict(options, scheme="alibi", causal=True),
    ):
        assert kernels(program) == 3
        assert "all-gather" not in program.text
        assert "all-to-all" not in program.text
        assert not large_gathers(program)


@slow
@pytest.mark.parametrize(
    "case",
    [
        dict(scheme="xl", shape=(2, 2048, 8, 64), causal=True),
        dict(scheme="sum", shape=(2, 1100, 4, 80), dtype="float32", ids=["kv_segment_ids"]),
        dict(scheme="sum", shape=(1, 4096, 8, 256), dtype="float32"),
        dict(scheme="shaw", shape=(128, 30, 4, 32)),
        dict(scheme="sum", topology="v5p:2x2x1"),
        dict(scheme="sum", topology="v6e:2x2"),
    ],
)
@libtpu
def test_the_kernel_compiles_for_other_shapes_and_chips(case):
    (program,) = compiled(dict(case, implementation="pallas"))
    assert kernels(program) == 3


@pytest.mark.parametrize("implementation", ["pallas", pytest.param("blockwise", marks=slow)])
@libtpu
def test_32768_tokens_need_under_a_gibibyte(implementation):
    (program,) = compiled(dict(implementation=implementation, shape=(1, 32768, 8, 64)))
    assert program.argument_bytes >= 3 * 32768 * 8 * 64 * 2
    assert 0 < program.temporary_bytes <= GIB


@slow
@libtpu
def test_a_gather_would_be_noticed():
    assert large_gathers(*compiled({}))


@slow
@pytest.mark.parametrize(("implementation", "length"), [("dense", 128), ("blockwise", 384)])
@libtpu
def test_no_gather_per_element(implementation, length):
    options = dict(implementation=implementation, shape=(2, length, 2, 64))
    programs = compiled(
        dict(options, scheme="shaw"),
        dict(options, scheme="t5", causal=True),
        dict(options, scheme="shaw", ids=["kv_positions"]),
        dict(options, scheme="unclamped"),
        dict(options, scheme="graph"),
    )
    assert not any(map(large_gathers, programs))


@slow
@libtpu
def test_auto_keeps_the_cpus_form_for_short_rows_off_a_tpu():
    assert not large_gathers(*compiled(dict(implementation="auto", shape=(32, 32, 4, 32))))


@pytest.mark.parametrize("version", ["0.0.7.*", "1.2.3"])
def test_a_folder_without_libtpu_is_named_with_the_release_for_this_jax(
    monkeypatch, tmp_path, version
):
    lines = ["numpy>=2", 'requests; extra == "tpu"', f'libtpu=={version}; extra == "tpu"']
    monkeypatch.setattr(importlib.metadata, "requires", {"jax": lines}.get)
    monkeypatch.setenv("RELPOS_LIBTPU", str(tmp_path))
    command = f"pip install --no-deps --target {tmp_path} 'libtpu=={version}'"
    with pytest.raises(InputError, match=re.escape(command)):
        tpu_compiler.tpu_mesh()


def test_a_batch_that_the_chips_cannot_share_is_refused():
    mesh = jax.make_mesh((4,), ("batch",))
    with pytest.raises(InputError, match=r"\(6,\) cannot be split over 4 chips"):
        programs.compile_for(jnp.add, mesh, replicated=jnp.ones(6), batch=jnp.ones(6))


if __name__ == "__main__":
    programs = [compile_here(**case) for case in json.loads(sys.argv[1])]
    json.dump([dataclasses.asdict(program) for program in programs], sys.stdout)
