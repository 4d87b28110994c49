"""Attention under the real GPU compiler. Nothing here runs on a GPU."""

import re
import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxlib import _jax

import relpos_jax as rp
from relpos_jax.diagnostics import gpu_compiler, programs
from tests.gpu_compiling import in_child

pytestmark = [pytest.mark.slow, pytest.mark.gpu_compiler]
MIB = 2**20
HEADS, LENGTH = P(None, None, "batch"), P(None, "batch")
MILLION = dict(shape=(1, 2**20, 8, 64), split=LENGTH, sequence_axis="batch")
SMALL = dict(scheme=rp.RoPE(), shape=(2, 512, 8, 64))
CASES = {
    "shaw": {},
    "plain": dict(scheme=rp.NoPE()),
    "heads": dict(topology="h100:8", shape=(8, 1024, 32, 64), kv_heads=8, split=HEADS),
    "million": MILLION | dict(topology="h100:8"),
    "padded": dict(topology="a100:2", shape=(2, 301, 1, 20), causal=False, padded=True),
    "length": SMALL | dict(topology="h100:2", split=LENGTH),
    "one key head": SMALL | dict(topology="h100:2", split=HEADS, kv_split=P(), kv_heads=1),
    "wide on h100": SMALL | dict(shape=(1, 512, 1, 256)),
    "wide on a100": SMALL | dict(shape=(1, 512, 1, 256), topology="a100"),
    "slopes": dict(scheme=rp.Shaw(16) + rp.ALiBi()),
}


def compile_step(topology="h100", scheme=None, shape=(4, 4096, 8, 64), split=None, **options):
    """Compiles "auto" forward and backward. Only `sequence_axis` gets to see the mesh."""
    mesh, scheme = gpu_compiler.gpu_mesh(topology), scheme or rp.Shaw(16)
    split = P("batch") if split is None else split
    kv_shape = (*shape[:2], options.pop("kv_heads", shape[2]), shape[3])
    qkv = [jax.ShapeDtypeStruct(x, "bfloat16") for x in (shape, kv_shape, kv_shape)]
    specs = [split, *[options.pop("kv_split", split)] * 2], P(), P()
    ids = jax.ShapeDtypeStruct(shape[:2], "int32") if options.pop("padded", False) else None
    params = jax.eval_shape(lambda: scheme.init(jax.random.key(0), *shape[2:]))

    def loss(qkv, params, ids):
        out = rp.attention(*qkv, scheme, params, kv_segment_ids=ids, **{"causal": True} | options)
        return jnp.square(out.astype(jnp.float32)).sum()

    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    step = jax.jit(jax.value_and_grad(loss, (0, 1)), in_shardings=shardings)
    seen = mesh.abstract_mesh if "sequence_axis" in options else jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(seen):
        compiled = step.lower(qkv, params, ids).compile()
    # Without a GPU, `cost_analysis` gives nothing. Neither counts the bytes of cuDNN's own calls.
    (module,) = compiled.runtime_executable().hlo_modules()
    costs = _jax.hlo_module_cost_analysis(jax.devices()[0].client, module)
    program = programs.describe(compiled)
    return types.SimpleNamespace(
        **vars(program),
        moved_bytes=costs["bytes accessed"],
        kernels=re.findall(r'= \(bf16\[([\d,]+)\].*"__cudnn\$fmha', program.text),
        loops=re.findall(r".* while\(.*", program.text),
    )


def compile_masked_layer():
    """T5 has a causal form, so the layer branches on whether the mask is causal."""
    mesh, layer = (
        gpu_compiler.gpu_mesh("h100:2"),
        rp.linen.MultiHeadAttention(1, position=rp.T5Bias()),
    )
    x, mask = jax.ShapeDtypeStruct((2, 8, 8), "float32"), jax.ShapeDtypeStruct((2, 1, 8, 8), bool)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)
    shardings = [NamedSharding(mesh, spec) for spec in (P(), P("batch"), P("batch"))]
    step = jax.jit(lambda own, x, mask: layer.apply(own, x, mask=mask), in_shardings=shardings)
    return step.lower(variables, x, mask).compile().as_text()


def compile_all():
    steps = {name: compile_step(**case) for name, case in CASES.items()}
    return steps | {"masked layer": compile_masked_layer()}


@pytest.fixture(scope="module")
def found():
    return in_child(compile_all)


def test_shaw_is_two_calls_of_cudnn_and_a_band_that_moves_at_most_a_gibibyte(found):
    shaw, plain = found["shaw"], found["plain"]
    assert shaw.kernels == plain.kernels == ["4,8,4096,64"] * 2
    assert not shaw.loops and " scatter(" not in shaw.text
    assert plain.temporary_bytes <= 49 * MIB and shaw.temporary_bytes <= 192 * MIB
    assert 0 < shaw.moved_bytes - plain.moved_bytes <= 1024 * MIB


def test_each_gpu_computes_only_its_own_heads(found):
    assert found["heads"].kernels == ["8,4,1024,64"] * 2
    assert not re.search("all-gather|all-to-all", found["heads"].text)


def test_a_million_tokens_fit_eight_h100s(found):
    x = found["million"]
    assert (
        x.argument_bytes + x.output_bytes + x.temporary_bytes
        < gpu_compiler.CARDS["h100"].memory / 10
    )
    assert x.kernels and "collective-permute" in x.text and "all-gather" not in x.text
    assert all("known_trip_count" in loop for loop in x.loops)


def test_the_choice_between_padded_and_packed_rows_keeps_the_batch_split(found):
    assert (
        found["padded"].kernels == ["1,1,302,24"] * 4 and "all-gather" not in found["padded"].text
    )


def test_so_does_a_layers_choice_between_causal_and_other_masks(found):
    assert " conditional(" in found["masked layer"] and "all-gather" not in found["masked layer"]


@pytest.mark.parametrize("name", ["length", "one key head", "wide on h100"])
def test_cudnn_serves_awkward_shapes_and_shardings(found, name):
    assert found[name].kernels


def test_otherwise_auto_is_dense_or_loops_whose_counts_are_known(found):
    dense, blockwise = found["wide on a100"], found["slopes"]
    assert not (dense.kernels or dense.loops or blockwise.kernels)
    assert blockwise.loops and all("known_trip_count" in loop for loop in blockwise.loops)
    assert blockwise.temporary_bytes < 2048 * MIB
    assert not re.search(r" (scatter|conditional)\(", blockwise.text)
