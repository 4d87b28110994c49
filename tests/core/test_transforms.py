"""`attention` under JAX's transformations and on several devices, against one plain call."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import relpos_jax as rp

pytestmark = pytest.mark.slow

BATCH, HEADS, KV_HEADS, WIDTH = 4, 4, 2, 4
# Between them, every kind of term and every per-row argument.
SCHEMES = {
    "tables": rp.Shaw(2, per_head=True) + rp.T5Bias(8, 6) + rp.RoPE() + rp.ALiBi(),
    "hooks": rp.Graph(3) + rp.TransformerXL(features=4),
}
# The scheme, the implementation and the length.
DENSE, BLOCKWISE = ("tables", "dense", 6), ("tables", "blockwise", 6)
DENSE_HOOKS, SEVERAL_TILES = ("hooks", "dense", 6), ("hooks", "blockwise", 300)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def name(value):
    return "-".join(map(str, value)) if isinstance(value, tuple) else value


def draw(tree, rng):
    return jax.tree.map(lambda x: rng.normal(size=x.shape).astype(np.float32) / 2, tree)


@functools.cache
def operands(case):
    scheme, _, length = case
    rng = np.random.default_rng(0)
    params = draw(
        jax.eval_shape(lambda: SCHEMES[scheme].init(jax.random.key(0), HEADS, WIDTH)), rng
    )
    heads = {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}
    qkv = draw({x: np.empty((BATCH, length, h, WIDTH)) for x, h in heads.items()}, rng)
    rows = {
        "kv_segment_ids": np.sort(rng.integers(0, 3, (BATCH, length), np.int32)),
        "dropout_key": rng.integers(0, 2**32, (BATCH, 2), np.uint32),
    }
    if scheme == "hooks":
        rows["edges"] = rng.integers(0, 3, (BATCH, length, length), np.int32)
        rows["mask"] = rng.random((BATCH, 1, length, length)) < 0.8
        rows["kv_positions"] = rng.integers(1, 3, (BATCH, length)).cumsum(1, np.int32)
    return params, qkv, rows


def attend(case, params, qkv, rows):
    options = {"causal": True, "dropout_rate": 0.25, "implementation": case[1]}
    return rp.attention(**qkv, scheme=SCHEMES[case[0]], params=params, **rows, **options)


def with_gradients(function):
    """Maps (params, qkv, rows) to the output, and the gradients of the first two."""

    def run(params, qkv, rows):
        out, pull = jax.vjp(lambda params, qkv: function(params, qkv, rows), params, qkv)
        return out, *pull(jax.numpy.cos(out))

    return run


def expected(case):
    return plain_call((case[0], "dense", case[2]))


@functools.cache
def plain_call(case):
    plain = with_gradients(functools.partial(attend, case))
    result = jax.device_get(jax.jit(plain)(*operands(case)))
    assert all(np.abs(x).max() > 1e-3 for x in jax.tree.leaves(result))
    return result


def assert_close(got, wanted):
    def check(got, wanted):
        np.testing.assert_allclose(got, wanted, atol=2e-5 * max(1, np.abs(wanted).max()))

    jax.tree.map(check, jax.device_get(got), wanted)


def one_row_each(tree):
    return jax.tree.map(lambda x: x[:, None], tree)


def make_mesh(axis_types):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types)


@pytest.mark.parametrize("case", [DENSE, BLOCKWISE], ids=name)
def test_vmap(case):
    def mapped(params, qkv, rows):
        per_row = jax.vmap(functools.partial(attend, case), (None, 0, 0))
        return per_row(params, *one_row_each((qkv, rows)))[:, 0]

    assert_close(jax.jit(with_gradients(mapped))(*operands(case)), expected(case))


@pytest.mark.parametrize("case", [DENSE, BLOCKWISE], ids=name)
def test_pmap(case):
    params, *batch = operands(case)
    step = jax.pmap(with_gradients(functools.partial(attend, case)), in_axes=(None, 0, 0))
    out, d_params, d_qkv = jax.device_get(step(params, *one_row_each(batch)))
    out, d_qkv = jax.tree.map(lambda x: x[:, 0], (out, d_qkv))
    assert_close((out, jax.tree.map(lambda x: x.sum(0), d_params), d_qkv), expected(case))


@pytest.mark.parametrize(
    ("case", "gradient"),
    [
        (BLOCKWISE, "inside"),
        slow(DENSE, "outside"),
        slow(SEVERAL_TILES, "outside"),
    ],
    ids=name,
)
def test_shard_map_sums_the_gradient_of_shared_tables(case, gradient):
    rows = P(("data", "model"))
    mesh = make_mesh((AxisType.Auto,) * 2)
    split = functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), rows, rows), check_vma=True)
    function = functools.partial(attend, case)
    if gradient == "inside":
        step = split(with_gradients(function), out_specs=(rows, P(), rows))
    else:
        step = with_gradients(split(function, out_specs=rows))
    assert_close(jax.jit(step)(*operands(case)), expected(case))


@pytest.mark.parametrize(
    ("case", "kinds"),
    [
        (BLOCKWISE, ("Explicit", "Explicit")),
        slow(DENSE_HOOKS, ("Explicit", "Auto")),
        slow(BLOCKWISE, ("Auto", "Auto")),
    ],
    ids=name,
)
def test_batch_and_heads_split_over_a_mesh(case, kinds):
    mesh = make_mesh(tuple(AxisType[kind] for kind in kinds))
    specs = (P(), P("data", None, "model"), P("data"))
    placed = jax.device_put(operands(case), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        result = jax.jit(with_gradients(functools.partial(attend, case)))(*placed)
    assert_close(result, expected(case))
    assert result[0].sharding.is_equivalent_to(placed[1]["q"].sharding, 4)


def test_explicit_axes_need_no_set_mesh_and_a_split_batch_stays_split():
    case = DENSE
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    params, *batch = operands(case)
    batch = jax.device_put(batch, NamedSharding(mesh, P("data")))
    step = jax.jit(with_gradients(functools.partial(attend, case)))
    compiled = step.lower(params, *batch).compile()
    assert_close(compiled(params, *batch), expected(case))
    assert not re.search("all-gather|all-to-all", compiled.as_text())


def test_a_loop_carries_a_cache_over_explicit_axes():
    scheme = SCHEMES["tables"]
    params, qkv, _ = operands(DENSE)
    options = {"scheme": scheme, "params": params, "causal": True, "return_weights": True}
    wanted = jax.device_get(jax.jit(lambda qkv: rp.attention(**qkv, **options))(qkv))

    def decode(qkv):
        def step(cache, token):
            *result, cache = rp.attention(**one_row_each(token), **options, cache=cache)
            return cache, result

        tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), qkv)
        out, weights = jax.lax.scan(step, rp.Cache.empty(BATCH, 6, KV_HEADS, WIDTH), tokens)[1]
        return out[:, :, 0].swapaxes(0, 1), weights[:, :, :, 0].transpose(1, 2, 0, 3)

    with jax.set_mesh(make_mesh((AxisType.Explicit,) * 2)):
        assert_close(jax.jit(decode)(jax.device_put(qkv, P("data", None, "model"))), wanted)
