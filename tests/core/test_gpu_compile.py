"""Attention under the real GPU compiler. Nothing here runs on a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import relpos_jax as rp
from relpos_jax.diagnostics import gpu_compiler, programs
from tests.core.test_tpu_compile import SCHEMES
from tests.gpu_compiling import in_child

pytestmark = [pytest.mark.slow, pytest.mark.gpu_compiler]
MIB = 2**20
ONLY_HERE = {"rope": rp.RoPE(), "local": rp.Inkling() + rp.Window(512) + rp.LogScale()}


def compile_step(
    topology="h100", scheme="shaw", shape=(1, 32768, 8, 64), dtype="bfloat16", ids=(), **options
):
    """Compiles attention forward and backward, with the batch or `sequence_axis` split."""
    mesh, scheme = gpu_compiler.gpu_mesh(topology), (SCHEMES | ONLY_HERE)[scheme]
    split = P(None, "batch") if "sequence_axis" in options else P("batch")
    kv_shape = (*shape[:2], options.pop("kv_heads", shape[2]), shape[3])

    def placed(shape, dtype, spec=split):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def loss(qkv, params, ids):
        if any(part.needs_inputs for part in scheme.parts):
            ids = ids | {"kv_inputs": qkv[0].reshape(*shape[:2], -1)}
        out = rp.attention(*qkv, scheme, params, dropout_key=jax.random.key(0), **ids, **options)
        return jnp.square(out.astype(jnp.float32)).sum()

    params = jax.eval_shape(lambda: scheme.init(jax.random.key(0), *shape[2:]))
    arguments = (
        [placed(x, dtype) for x in (shape, kv_shape, kv_shape)],
        jax.tree.map(lambda x: placed(x.shape, x.dtype, P()), params),
        {name: placed(shape[:2], "int32") for name in ids},
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        step = jax.jit(jax.value_and_grad(loss, (0, 1)))
        return programs.describe(step.lower(*arguments).compile())


def compile_all(cases):
    return [compile_step(**case) for case in cases]


compiled = functools.partial(in_child, compile_all)


def loops(program):
    return re.findall(r".* while\(.*", program.text)


def test_a_million_tokens_fit_eight_h100s_in_half_of_what_they_take_on_four():
    case = dict(shape=(1, 2**20, 8, 64), causal=True, sequence_axis="batch")
    cases = [case | dict(topology=f"h100:{n}") for n in (4, 8)]
    found = compiled(cases)
    four, eight = (x.argument_bytes + x.output_bytes + x.temporary_bytes for x in found)
    assert eight < gpu_compiler.CARDS["h100"].memory / 10
    # The tiles of "auto" take the same room at any length.
    assert eight < 0.6 * four
    assert "collective-permute" in found[1].text and "all-gather" not in found[1].text
    assert all("known_trip_count" in loop for loop in loops(found[1]))


def test_auto_is_cudnn_or_dense_or_loops_whose_counts_are_known():
    rope = dict(scheme="rope", shape=(2, 4096, 8, 64), causal=True)
    fused, short, long, packed = compiled(
        [
            rope | dict(topology="h100:2", kv_heads=2, ids=["kv_positions"]),
            dict(shape=(16, 256, 8, 64)),
            dict(shape=(4, 4096, 8, 64), causal=True),
            rope | dict(ids=["kv_segment_ids"], shape=(1, 32768, 8, 64)),
        ]
    )
    assert fused.text.count('"__cudnn$fmha') == 2 and "all-gather" not in fused.text
    assert not loops(fused) and not loops(short)
    for program in (long, packed):
        assert loops(program) and all("known_trip_count" in loop for loop in loops(program))
        assert program.temporary_bytes < 2048 * MIB
    for program in (short, long, packed):
        assert not re.search(r"cudnn\$fmha| (scatter|conditional)\(", program.text)


def cudnn_calls_when_differentiated():
    gpu_compiler.gpu_mesh("h100")
    functions = [
        lambda x: rp.attention(x, x, x),
        lambda x: jax.vmap(lambda q: rp.attention(q, x, x))(jnp.stack([x, 2 * x, 3 * x])),
        lambda x: rp.attention(x[:, :177], x, x),
        lambda x: rp.attention(x[:, :128], x, x, causal=True),
        lambda x: rp.attention(*[x[..., :20]] * 3),
        lambda x: rp.attention(x, x, x, rp.ALiBi()),
        lambda x: rp.attention(x, x, x, kv_segment_ids=jnp.ones((1, 256), int)),
        lambda x: rp.attention(*[x[:, :160]] * 3),  # Keeps its forward-mode derivatives.
    ]
    x = jax.ShapeDtypeStruct((2, 256, 2, 64), "bfloat16")
    steps = (jax.jit(jax.grad(lambda x, f=f: f(x).astype("float32").sum())) for f in functions)
    lowered = (step.trace(x).lower(lowering_platforms=("cuda",)) for step in steps)
    return [
        "cudnn" in program.as_text() or "CustomSPMD" in program.as_text() for program in lowered
    ]


def test_auto_leaves_cudnn_alone_where_it_would_fail_or_be_wrong():
    assert in_child(cudnn_calls_when_differentiated) == [True] * 2 + [False] * 6
