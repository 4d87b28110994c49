"""The TPU kernel in interpret mode, against the formula written out with gathers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import relpos_jax as rp
from relpos_jax.core.backends.tpu import fused, labels
from relpos_jax.core.visibility import Visibility
from relpos_jax.errors import InputError
from relpos_jax.schemes import Tables, Terms

pytestmark = pytest.mark.slow

HEADS, WIDTH = 2, 8
ALL = ("table_q", "key_table", "value_table", "bias", "slopes")
SHAW = ("key_table", "value_table")
PER_ROW = ("q", "k", "v", "table_q")
slow = pytest.mark.slow


def fused_attention(q, k, v, *, left=0, right=0, causal=False, segments=None, **options):
    tables = [options.pop(name, None) for name in (*SHAW, "bias")]
    terms = Terms((Tables((left, right), *tables),), slopes=options.pop("slopes", None))
    visibility = Visibility(causal, *(segments or (None, None)))
    table_q = options.pop("table_q", None)
    return fused.fused_attention(q, k, v, table_q, terms, visibility, **options)[0]


def literal(q, k, v, *, left=0, right=0, causal=False, segments=None, **terms):
    n, m = q.shape[1], k.shape[1]
    offset = np.arange(m) - np.arange(m - n, m)[:, None]
    label = np.clip(offset, -left, right) + left

    def by_pair(table):
        return jnp.broadcast_to(table[label], (n, m, HEADS, WIDTH))

    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k)
    if "key_table" in terms:
        logits += jnp.einsum(
            "bqhd,qkhd->bhqk", terms.get("table_q", q), by_pair(terms["key_table"])
        )
    if "bias" in terms:
        logits += terms["bias"][label].transpose(2, 0, 1)
    if "slopes" in terms:
        logits -= terms["slopes"][:, None, None] * np.abs(offset)
    visible = offset <= 0 if causal else np.ones((n, m), bool)
    if segments is not None:
        of_query, of_key = segments[0][:, None, :, None], segments[1][:, None, None]
        visible = visible & (of_query == of_key) & (of_key != 0)
    weights = jax.nn.softmax(jnp.where(visible, logits, -1e30)) * visible
    out = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
    if "value_table" in terms:
        out += jnp.einsum("bhqk,qkhd->bqhd", weights, by_pair(terms["value_table"]))
    return out


def draw(terms, n, m, left, right, batch=2, table_heads=HEADS):
    rng = np.random.default_rng(0)
    rows = left + right + 1
    shapes = dict.fromkeys(("q", "table_q"), (batch, n, HEADS, WIDTH))
    shapes |= dict.fromkeys(("k", "v"), (batch, m, HEADS, WIDTH))
    shapes |= dict.fromkeys(SHAW, (rows, table_heads, WIDTH)) | {"bias": (rows, HEADS)}
    arrays = {name: 0.6 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    arrays["slopes"] = np.float32([0.03, 0.2])
    return {name: arrays[name] for name in ("q", "k", "v", *terms)}


def packed(n, m):
    """Two segments and trailing padding; then leading padding, and queries with no key at all."""
    slots = np.arange(m)
    keys = np.stack([np.where(slots < m - 3, 1 + (slots > m * 0.6), 0), 5 * (slots > m // 3)])
    queries = keys[:, -n:].copy()
    queries[1, -2:] = 9
    return queries, keys


def with_gradients(function):
    def run(arrays):
        out, pull_back = jax.vjp(lambda arrays: function(**arrays), arrays)
        cotangent = jnp.cos(arrays["q"].astype(jnp.float32) * 9).astype(jnp.bfloat16)
        return {"out": out, **pull_back(cotangent.astype(out.dtype))[0]}

    return jax.jit(run)


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        atol = tolerance * max(1, np.abs(value).max())
        np.testing.assert_allclose(
            np.float32(actual[name]), value, 0, atol, equal_nan=False, err_msg=name
        )


def check(terms, n, m, left, right, causal, segments, tile=4, block=8, **sizes):
    arrays = draw(terms, n, m, left, right, **sizes)
    options = dict(left=left, right=right, causal=causal)
    options["segments"] = packed(n, m) if segments else None
    kernel = functools.partial(fused_attention, tile=tile, block=block, **options)
    expected = with_gradients(functools.partial(literal, **options))(arrays)
    assert_close(with_gradients(kernel)(arrays), expected)


@pytest.mark.parametrize(
    ("terms", "n", "m", "left", "right", "causal", "segments"),
    [
        pytest.param(ALL, 37, 37, 6, 3, False, False, id="all-terms"),
        pytest.param(ALL, 19, 42, 5, 9, True, True, id="causal-packed-fewer-queries"),
        pytest.param(SHAW, 8, 8, 30, 30, False, False, id="clip-beyond-length", marks=slow),
        pytest.param(ALL, 24, 24, 0, 0, False, True, id="clip-0", marks=slow),
        pytest.param(SHAW, 1, 29, 4, 4, True, False, id="one-query", marks=slow),
        pytest.param(SHAW, 27, 10, 2, 2, True, False, id="more-queries", marks=slow),
        pytest.param(("bias",), 48, 48, 13, 0, True, False, id="t5", marks=slow),
        pytest.param(("slopes",), 21, 21, 0, 0, True, True, id="alibi", marks=slow),
        pytest.param(("value_table",), 30, 30, 1, 17, False, True, id="values-only", marks=slow),
        pytest.param((), 16, 16, 0, 0, False, False, id="plain", marks=slow),
    ],
)
def test_matches_the_formula(terms, n, m, left, right, causal, segments):
    check(terms, n, m, left, right, causal, segments)


@pytest.mark.parametrize("seed", range(8))
def test_matches_the_formula_on_random_geometry(seed):
    rng = np.random.default_rng(seed)
    n, extra, left, right = (int(x) for x in rng.integers([3, 0, 0, 0], [40, 20, 14, 14]))
    terms = [name for name in ALL if rng.random() < 0.7]
    check(terms, n, n + extra, left, right, seed % 2 == 1, seed % 4 > 1, block=4 * (1 + seed % 3))


def test_matches_the_formula_with_the_tile_of_a_tpu():
    check(ALL, 700, 700, 130, 16, False, True, tile=128, block=None, table_heads=1)


@pytest.mark.parametrize("size", [4, pytest.param(128, marks=slow)])
def test_the_interpreter_skews_as_the_tpu_does(size):
    x = np.arange(2 * size * size, dtype=np.float32).reshape(size, 2 * size)
    expected = np.stack([np.roll(row, i) for i, row in enumerate(x)])
    for skew in (labels._skew_by_roll, labels._skew_by_reshape):
        np.testing.assert_array_equal(jax.jit(skew)(x), expected)


def test_bfloat16_keeps_its_dtype_and_stays_close():
    arrays = draw(ALL, 20, 20, 3, 3, table_heads=1)
    arrays |= {name: arrays[name].astype(jnp.bfloat16) for name in PER_ROW}
    kernel = functools.partial(fused_attention, left=3, right=3, tile=4, block=4)
    actual = with_gradients(kernel)(arrays)
    exact = with_gradients(functools.partial(literal, left=3, right=3))
    assert (actual["out"].dtype, actual["bias"].dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(actual, exact(jax.tree.map(np.float32, arrays)), tolerance=2e-2)


@pytest.mark.parametrize(("chip", "most"), [("TPU v5 lite", 2**14), ("TPU v5p", 2**12)])
def test_tables_too_large_for_the_chip_are_refused(chip, most):
    def trace(clip):
        x = jax.ShapeDtypeStruct((1, 2**16, 1, 1), "float32")
        table = jax.ShapeDtypeStruct((2 * clip + 1, 1, 1), "float32")
        attend = functools.partial(fused_attention, left=clip, right=clip)
        jax.eval_shape(attend, x, x, x, key_table=table)

    device = jax.sharding.AbstractDevice(device_kind=chip, num_cores=1, platform="tpu")
    mesh = jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        trace(most)
        with pytest.raises(InputError, match=rf"offsets from -{2 * most} to {2 * most}.*blockwise"):
            trace(2 * most)


@pytest.mark.parametrize(
    ("scheme", "causal", "value_width"),
    [
        pytest.param(rp.RoPE() + rp.Shaw(clip=(5, 2)) + rp.T5Bias() + rp.ALiBi(), False, WIDTH),
        pytest.param(rp.TransformerXL(clamp=140), True, 3, marks=slow),
        pytest.param(rp.NoPE(), True, WIDTH, marks=slow),
    ],
)
def test_attention_gives_what_the_dense_form_gives(scheme, causal, value_width):
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(lambda: scheme.init(jax.random.key(0), HEADS, WIDTH))
    leaves, tree = jax.tree.flatten(shapes)
    arrays = draw((), 150, 270, 0, 0)
    arrays |= {str(i): rng.standard_normal(x.shape, np.float32) for i, x in enumerate(leaves)}

    def run(implementation, q, k, v, **tables):
        params = tree.unflatten(tables[str(i)] for i in range(len(leaves)))
        ids = packed(150, 270)[1]
        options = dict(
            causal=causal, kv_segment_ids=ids, q_segment_ids=None if causal else ids[:, -150:]
        )
        v = v[..., :value_width]
        out = rp.attention(q, k, v, scheme, params, implementation=implementation, **options)
        return jnp.pad(out, [(0, 0)] * 3 + [(0, WIDTH - value_width)])

    assert_close(
        *(with_gradients(functools.partial(run, x))(arrays) for x in ("pallas_tpu", "dense"))
    )


@pytest.mark.parametrize(
    ("cause", "scheme", "dtype", "options"),
    [
        ("dropout", rp.NoPE(), "float32", dict(dropout_rate=0.1, dropout_key=jax.random.key(0))),
        ("a dense mask", rp.NoPE(), "float32", dict(mask=np.ones((3, 3), bool))),
        (
            "a cache, or q_positions",
            rp.ALiBi(),
            "float32",
            dict(kv_positions=np.int32([[0, 2, 5]])),
        ),
        ("graph edges", rp.Graph(2), "float32", dict(edges=np.zeros((1, 3, 3), np.int32))),
        ("`bias`, or a score function", rp.TransformerXL(), "float32", {}),
        ("float16", rp.NoPE(), "float16", {}),
    ],
)
def test_what_the_kernel_cannot_do_is_refused(cause, scheme, dtype, options):
    def run(x):
        params = scheme.init(jax.random.key(0), HEADS, WIDTH)
        return rp.attention(x, x, x, scheme, params, implementation="pallas_tpu", **options)

    with pytest.raises(InputError, match=f"support {cause}.*blockwise"):
        jax.eval_shape(run, jax.ShapeDtypeStruct((1, 3, HEADS, WIDTH), dtype))


SMALL = functools.partial(fused_attention, left=2, right=1, tile=4, block=4)


def specs(arrays):
    return {name: PartitionSpec("x") if name in PER_ROW else PartitionSpec() for name in arrays}


def mapped(transform, arrays):
    def function(q, k, v, **tables):
        rows = (x.reshape(4, 1, *x.shape[1:]) for x in (q, k, v))
        each = transform(lambda q, k, v, tables: SMALL(q, k, v, **tables), in_axes=(0, 0, 0, None))
        return each(*rows, tables).reshape(q.shape)

    return with_gradients(function).__wrapped__(arrays)


def shard_mapped(check_vma, arrays):
    function = jax.shard_map(
        lambda arrays: SMALL(**arrays),
        mesh=jax.make_mesh((4,), ("x",), (AxisType.Auto,)),
        in_specs=(specs(arrays),),
        out_specs=PartitionSpec("x"),
        check_vma=check_vma,
    )
    return with_gradients(lambda **arrays: function(arrays))(arrays)


def sharded(shape, axis_types, arrays):
    mesh = jax.make_mesh(shape, ("x", "y")[: len(shape)], axis_types)
    arrays = jax.device_put(arrays, {n: NamedSharding(mesh, s) for n, s in specs(arrays).items()})
    compiled = with_gradients(SMALL).lower(arrays).compile()
    if len(shape) == 1:
        assert "all-gather" not in compiled.as_text()
    return compiled(arrays)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(functools.partial(sharded, (4,), (AxisType.Auto,)), id="jit"),
        pytest.param(functools.partial(shard_mapped, True), id="shard_map", marks=slow),
        pytest.param(functools.partial(mapped, jax.pmap), id="pmap", marks=slow),
        pytest.param(functools.partial(mapped, jax.vmap), id="vmap", marks=slow),
        pytest.param(functools.partial(shard_mapped, False), id="unchecked", marks=slow),
        pytest.param(
            functools.partial(sharded, (4,), (AxisType.Explicit,)), id="explicit", marks=slow
        ),
        pytest.param(
            functools.partial(sharded, (2, 2), (AxisType.Explicit, AxisType.Auto)),
            id="two-axes",
            marks=slow,
        ),
    ],
)
def test_data_parallelism_changes_nothing(run):
    arrays = draw(SHAW, 11, 11, 2, 1, batch=4, table_heads=1)
    assert_close(run(arrays), with_gradients(functools.partial(literal, left=2, right=1))(arrays))
