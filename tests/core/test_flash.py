"""Splash attention, interpreted, and cuDNN, emulated, against the literal formula."""

import functools
import itertools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import relpos_jax as rp
from relpos_jax.core import backends
from relpos_jax.core.backends import report
from relpos_jax.core.backends.flash import stretches
from relpos_jax.errors import RunError
from tests import emulated_cudnn, oracle
from tests.conformance import (
    IN_ATTENTION,
    VARIANTS,
    assert_close,
    causal_if_needed,
    check,
    operands,
    override,
    small,
)

slow = pytest.mark.slow
SCHEMES = (
    IN_ATTENTION
    | VARIANTS
    | {
        "none": rp.NoPE(),
        "all": rp.Shaw((2, 7)) + rp.TransformerXL(4) + rp.RoPE(clip=5) + small("t5+inkling+sink"),
        "far-keys-beyond-tables": rp.Shaw(2) + rp.RoPE(clip=6) + rp.Window((11, 9)),
    }
)
TYPES = {"cudnn": ("float16", 3e-3), "splash": ("float32", 2e-5)}


@pytest.fixture
def gpu(monkeypatch):
    """cuDNN is emulated, and "auto" takes it for a few tokens."""
    override(monkeypatch, backends, "DENSE_ON_GPU", 4)
    monkeypatch.setattr(backends.flash, "SHORTEST", 4)
    with emulated_cudnn.as_on_a_gpu():
        yield


@pytest.fixture
def kernel(request):
    if request.param == "cudnn":
        request.getfixturevalue("gpu")
    return request.param


def drawn(kernel, scheme, *sizes, **options):
    arrays = operands(scheme, *sizes, **options)
    return arrays | {name: arrays[name].astype(TYPES[kernel][0]) for name in "qkv"}


def segments(kernel, keys):
    """Padding on the right, on both sides, and throughout. Splash also gets a packed row."""
    slots = np.arange(keys)
    first = 1 + (slots > keys * 0.6) * (kernel == "splash")
    return np.stack(
        [first * (slots < keys - 3), 7 * (slots > keys // 4) * (slots < keys - 1), 0 * slots]
    )


def two_sided(kernel):
    return (2, 22, 29, 2, 6), {}


def causal_padded(kernel):
    return (3, 19, 35, 4, 8, 2), dict(causal=True, kv_segment_ids=segments(kernel, 35), scale=0.6)


def two_sided_padded(kernel):
    return (3, 25, 25, 2, 8, 1), dict(kv_segment_ids=segments(kernel, 25))


def more_queries(kernel):
    ids = dict(q_segment_ids=segments("cudnn", 27), kv_segment_ids=segments("cudnn", 10))
    return (3, 27, 10, 2, 8), ids


def several_blocks(kernel):
    return (1, 150, 150, 1, 4), dict(causal=True)


def serves(scheme):
    """Whether the flash kernels are meant to take it."""
    refused = {"alibi", "graph", "deberta", "fire", "forgetting"}
    refused |= {"chunks", "cope", "soft_cap", "stick_breaking", "xpos", "grid_bias"}
    if any(getattr(x, "first", 0) for x in scheme.parts):
        return False
    return not any(x.name in refused or getattr(x, "clamp", 0) is None for x in scheme.parts)


def cases():
    """All but the kernels' own wrappers is shared, so cuDNN, which compiles sooner, gets most."""
    served = [name for name, scheme in SCHEMES.items() if serves(scheme)]
    sums = ["all", "far-keys-beyond-tables"]
    groups = [
        (["cudnn"], served, [two_sided_padded]),
        (["splash"], [x for x in served if x in IN_ATTENTION], [causal_padded]),
        (["cudnn"], ["none", "all"], [causal_padded]),
        (["cudnn"], ["none", sums[1]], [two_sided, more_queries]),
        (["splash"], ["none", sums[1]], [two_sided]),
        (["splash"], ["shaw"], [more_queries]),
        (["cudnn", "splash"], ["shaw-beyond-length"], [several_blocks]),
    ]
    for kernel, name, situation in itertools.chain(*(itertools.product(*x) for x in groups)):
        label, marks = f"{kernel}-{name}-{situation.__name__}", () if name == "shaw" else slow
        yield pytest.param(kernel, SCHEMES[name], situation, id=label, marks=marks)


@pytest.mark.parametrize(("kernel", "scheme", "situation"), list(cases()), indirect=["kernel"])
def test_output_and_gradients_are_the_literal_formula(kernel, scheme, situation):
    sizes, options = situation(kernel)
    options |= causal_if_needed(scheme)
    check(scheme, drawn(kernel, scheme, *sizes), kernel, TYPES[kernel][1], **options)


@pytest.mark.parametrize("name", [name for name, x in SCHEMES.items() if not serves(x)])
def test_other_schemes_are_refused(name):
    scheme = SCHEMES[name]
    options = causal_if_needed(scheme) | dict(scheme=scheme, implementation="splash")
    if any(part.needs_edges for part in scheme.parts):
        options["edges"] = np.zeros((1, 10, 10), int)
    with pytest.raises(rp.InputError, match="'splash' does not support"):
        jax.eval_shape(
            functools.partial(rp.attention, **options), **operands(scheme, 1, 10, 10, 2, 8)
        )


def test_the_stretches_give_every_seen_pair_its_label_and_side_once():
    rng = np.random.default_rng(0)
    for _ in range(500):
        n, m, left, right, far, low, high = map(int, rng.integers([1, 1, 0, 0, 0, 0, 0], 9))
        first = int(rng.integers(-12, 12))
        far, low, high = (x if rng.random() < 0.5 else None for x in (far, -low, high))
        diagonals = np.arange(m) - np.arange(n)[:, None]
        found = np.zeros((3, n, m), int)
        for s in stretches.cut(n, m, first, (low, high), (left, right), far):
            inside = within(diagonals, s.low, s.high)
            labels = s.labels[0] + (0 if s.is_plain else diagonals - s.low)
            found += np.stack([inside, inside * labels, inside * s.side])
        offsets = diagonals - first
        sides = 0 if far is None else np.sign(offsets) * (abs(offsets) > far)
        seen = within(offsets, low, high)
        wanted = [seen, seen * (offsets.clip(-left, right) + left), seen * sides]
        np.testing.assert_array_equal(found, wanted)


def within(x, low, high):
    return (x >= (-99 if low is None else low)) & (x <= (99 if high is None else high))


# Transformations and devices, against dense attention.

SHAW = rp.Shaw(3)
BOTH = pytest.mark.parametrize("kernel", ["cudnn", "splash"], indirect=True)


def attend(implementation, x, **options):
    out = rp.attention(scheme=SHAW, implementation=implementation, causal=True, **x, **options)
    return out.astype("float32")


def gradient(function):
    return jax.grad(lambda x: jnp.sin(function(x)).sum())


def in_rows(f):
    """Maps the queries alone, which JAX's own rule for cuDNN gets wrong."""
    return lambda x: jax.vmap(lambda q: f(x | {"q": q}), out_axes=1)(jnp.stack([x["q"], -x["q"]]))


def twice(f):
    def step(x, _):
        return x | {"q": f(x).astype(x["q"].dtype)}, None

    return lambda x: jax.lax.scan(step, x, length=2)[0]["q"].astype("float32")


def vmap_of_grad(f):
    """The cotangent is not mapped."""
    each = jax.grad(lambda x: f(x).sum())
    return lambda x: jax.vmap(lambda q: each(x | {"q": q}))(jnp.stack([x["q"], -x["q"]]))


TRANSFORMS = {
    "grad-jit-vmap": lambda f: gradient(jax.jit(in_rows(f))),
    "vmap-grad": vmap_of_grad,
    "grad-scan-remat": lambda f: gradient(twice(jax.checkpoint(f))),
    "grad-remat-scan": lambda f: gradient(jax.checkpoint(twice(f))),
}


@slow
@BOTH
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_transformations(kernel, name):
    x = drawn(kernel, SHAW, 2, 12, 12, 2, 8)
    found, wanted = (
        jax.jit(TRANSFORMS[name](functools.partial(attend, how)))(x) for how in (kernel, "dense")
    )
    assert_close(found, wanted, 2 * TYPES[kernel][1])


def mesh_of(kind, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType[kind],) * len(sizes))


def by_spec(mesh, q, kv):
    specs = {"q": q, "k": kv, "v": kv, "params": P()}
    return {name: NamedSharding(mesh, spec) for name, spec in specs.items()}


ROWS, HEADS, LENGTH = P("x"), P(None, None, "x"), P(None, "x")


@slow
@pytest.mark.parametrize(
    ("kernel", "q", "kv", "kv_heads", "gathers"),
    [
        ("cudnn", ROWS, ROWS, 2, False),
        ("cudnn", HEADS, HEADS, 4, False),
        ("cudnn", HEADS, P(), 1, True),
        ("cudnn", LENGTH, LENGTH, 2, True),
        ("splash", LENGTH, LENGTH, 2, True),
    ],
    indirect=["kernel"],
)
def test_a_mesh_that_only_in_shardings_names(kernel, q, kv, kv_heads, gathers):
    x = drawn(kernel, SHAW, 4, 12, 12, 8, 8, kv_heads)
    shardings = by_spec(mesh_of("Auto", x=4), q, kv)
    step = jax.jit(gradient(functools.partial(attend, kernel)), in_shardings=(shardings,))
    compiled = step.lower(x).compile()
    wanted = jax.jit(gradient(functools.partial(attend, "dense")))(x)
    assert_close(compiled(jax.device_put(x, shardings)), wanted, TYPES[kernel][1])
    assert gathers or not re.search("all-gather|all-to-all", compiled.as_text())


@slow
@BOTH
@pytest.mark.parametrize("how", ["placed", "explicit", "shard_map", "pmap"])
def test_rows_on_several_devices(kernel, how):
    x = drawn(kernel, SHAW, 4, 12, 12, 2, 8)
    function, ids = functools.partial(attend, kernel), np.int32([[0] + [1] * 11])
    function = functools.partial(function, kv_segment_ids=ids)
    wanted = jax.jit(gradient(functools.partial(attend, "dense", kv_segment_ids=ids)))(x)
    mesh = mesh_of("Explicit" if how == "explicit" else "Auto", x=2, y=1 if how == "placed" else 2)
    shardings = by_spec(mesh, ROWS, ROWS)
    if how == "pmap":
        rows = {name: x[name][:, None] for name in "qkv"}
        found = jax.pmap(lambda rows: gradient(function)(x | rows))(rows)
        found = jax.tree.map(lambda x, y: x.reshape(-1, *y.shape).sum(0), jax.device_get(found), x)
    else:
        if how == "shard_map":
            specs = jax.tree.map(lambda x: x.spec, shardings)
            function = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=ROWS)
        placed = jax.device_put(x, shardings)
        compiled = jax.jit(gradient(function)).lower(placed).compile()
        found = compiled(placed)
        assert how != "placed" or "all-gather" not in compiled.as_text()
    assert_close(found, wanted, TYPES[kernel][1])


@slow
@pytest.mark.parametrize(
    ("kernel", "scheme", "queries", "options"),
    [
        ("cudnn", rp.Shaw((12, 2)) + rp.Sink(), 40, {}),
        ("cudnn", rp.T5Bias(8, 6) + rp.RoPE(clip=8) + rp.Window(13), 20, {"causal": True}),
        ("splash", rp.Shaw(3), 40, {"causal": True}),
    ],
    indirect=["kernel"],
)
def test_a_length_split_over_devices(kernel, scheme, queries, options):
    arrays, ids = drawn(kernel, scheme, 2, queries, 40, 2, 8, 1), segments(kernel, 40)[:2]
    rows = 1 if queries == 40 else 2  # Then the batch is split too.
    with jax.set_mesh(mesh_of("Auto", rows=rows, length=4 // rows)):
        options = options | dict(sequence_axis="length", kv_segment_ids=ids)
        check(scheme, arrays, kernel, TYPES[kernel][1], **options)


# What cuDNN cannot do, and what "auto" does then.

PACKED = np.array([[1] * 5 + [2] * 7, [1] * 10 + [0] * 2])


def test_cudnn_refuses_packed_rows_or_gives_nan_if_jit_hides_them(gpu):
    x = drawn("cudnn", SHAW, 2, 12, 12, 2, 8)
    out = jax.jit(functools.partial(attend, "cudnn"))(x, kv_segment_ids=PACKED)
    wanted = oracle.attention(scheme=SHAW, causal=True, kv_segment_ids=PACKED, **x)
    assert np.isnan(out[0]).all()
    assert_close(out[1], wanted[1], 3e-3)
    with pytest.raises(rp.InputError, match="a row is packed"):
        jax.jit(functools.partial(attend, "cudnn", kv_segment_ids=PACKED))(x)


@slow
def test_auto_leaves_cudnn_for_a_batch_that_is_packed_or_has_gaps(gpu):
    x, slots = drawn("cudnn", SHAW, 2, 24, 24, 2, 8), np.arange(24)[None]

    def step(how):
        return jax.jit(lambda x, given: gradient(functools.partial(attend, how, **given))(x))

    auto, dense, packed = step("auto"), step("dense"), PACKED.repeat(2, 1)
    for ids, positions in [(packed > 0, slots), (packed, slots), (packed > 0, 2 * slots)]:
        given = dict(kv_segment_ids=ids.astype(int), kv_positions=positions)
        assert_close(auto(x, given), dense(x, given), 3e-3)
    assert "dot_product_attention_bwd" in str(auto.trace(x, given).jaxpr)


def test_a_cache_of_programs_can_tell_windows_apart_without_addresses(gpu):
    rows = NamedSharding(mesh_of("Auto", x=2), ROWS)
    x = jax.ShapeDtypeStruct((2, 16, 1, 8), "float16", sharding=rows)

    def program(window):
        step = jax.jit(lambda x: rp.attention(x, x, x, rp.Window(window), {}, causal=True))
        text, addresses = re.subn(r'backend_config = "\d+"', "", step.lower(x).as_text())
        assert addresses
        return text

    assert program(4) == program(4) != program(8)


@pytest.mark.parametrize(
    ("target", "chip", "width", "said"),
    [
        ("cuda", "7.5", 64, "dense .*A100 or later"),
        ("cuda", "9.0", 256, ": cudnn$"),
        ("cuda", "10.0", 128, ": cudnn$"),
        ("cuda", "10.0", 256, "dense .*need a Hopper"),
        ("cuda", "12.0", 136, "dense .*need a Hopper"),
        ("tpu", "TPU v3", 64, "dense .*v4 or later"),
        ("tpu", "TPU v4", 64, ": splash$"),
    ],
)
def test_auto_asks_what_the_chip_can_do(target, chip, width, said, monkeypatch):
    platform = "gpu" if target == "cuda" else "tpu"
    device = types.SimpleNamespace(platform=platform, compute_capability=chip, device_kind=chip)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    # JAX lets heads of up to 256 through on Hopper and on all that came after it.
    monkeypatch.setattr(emulated_cudnn.fused, "check_compute_capability", lambda least: True)
    x = jax.ShapeDtypeStruct((1, 256, 1, width), "bfloat16")
    with emulated_cudnn.with_library(), report.recording(target) as calls:
        jax.eval_shape(lambda x: rp.attention(x, x, x), x)
    (line,) = calls
    assert re.search(said, line)


def test_a_kernel_that_saves_something_else_is_refused(gpu, monkeypatch):
    attend_as_now = jax.nn.dot_product_attention

    def with_scaled_output(*arrays, **options):
        return jnp.sin(attend_as_now(*arrays, **options))

    monkeypatch.setattr(jax.nn, "dot_product_attention", with_scaled_output)
    with pytest.raises(RunError, match="gradients could be wrong"):
        jax.eval_shape(functools.partial(attend, "auto"), drawn("cudnn", SHAW, 1, 24, 24, 1, 8))


@pytest.mark.parametrize(
    ("target", "scheme", "shape", "options", "said"),
    [
        ("cuda", rp.RoPE(), (1, 161, 2, 64), {}, "rope, bfloat16, 161 x 161 tokens: cudnn$"),
        ("cuda", rp.RoPE(), (1, 160, 2, 64), {}, "dense .*only from 161"),
        ("cuda", rp.RoPE(), (1, 512, 2, 256), {}, "dense .*head dim must be <= 128"),
        ("cuda", rp.Shaw(16), (1, 256, 2, 20), {}, ": cudnn$"),
        ("cuda", rp.Shaw(16), (1, 255, 2, 64), {}, "dense .*only from 256"),
        ("cuda", rp.Shaw(512), (64, 8192, 8, 64), {}, "blockwise .*band of 1025 offsets"),
        ("cuda", rp.ALiBi(), (1, 512, 2, 64), {}, "dense .*cudnn does not support slopes"),
        ("cuda", rp.NoPE(), (1, 512, 2, 64), {"dropout_rate": 0.1}, "dense .*support dropout"),
        (
            "cuda",
            rp.NoPE(),
            (1, 512, 2, 64),
            {"kv_segment_ids": np.ones((1, 512), int)},
            "cudnn .*packed",
        ),
        ("tpu", rp.T5Bias() + rp.Sink(), (1, 4096, 2, 64), {"causal": True}, "causal.*: splash$"),
        ("tpu", rp.NoPE(), (1, 256, 1, 512), {}, "dense .*at most 256 wide"),
        ("tpu", rp.NoPE(), (1, 2**19, 1, 8), {}, "blockwise .*beyond 262,144"),
        ("default", rp.NoPE(), (1, 4096, 2, 64), {}, "blockwise .*no flash kernel"),
    ],
)
def test_the_report_says_what_auto_takes_and_why(target, scheme, shape, options, said):
    def call(x):
        params = scheme.init(jax.random.key(0), *shape[2:])
        return rp.attention(x, x, x, scheme, params, dropout_key=jax.random.key(0), **options)

    with emulated_cudnn.with_library(), report.recording(target) as calls:
        jax.eval_shape(call, jax.ShapeDtypeStruct(shape, "bfloat16"))
    (line,) = calls
    assert re.search(said, line)
