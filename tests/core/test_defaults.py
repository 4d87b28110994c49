"""What a call leaves unsaid is filled in rightly, or asked for."""

import functools
import re

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests import oracle
from tests.conformance import assert_close, operands, random_like, small


def attend(scheme, arrays, **options):
    """Arrays among the options are traced."""
    traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    fixed = {name: x for name, x in options.items() if name not in traced}
    return jax.jit(functools.partial(rp.attention, scheme=scheme, **fixed))(**arrays, **traced)


@pytest.mark.parametrize("hidden", [True, False], ids=["traced", "known"])
def test_cross_attention_does_not_depend_on_the_padding_of_either_side(hidden):
    scheme, ids = small("shaw+rope+fire"), np.array([[0, 1, 1, 0, 1, 1, 1, 1, 0]])
    arrays, of_q = operands(scheme, 1, 5, 9, 2, 4), np.array([[1, 1, 0, 1, 0]])
    options = {"q_segment_ids": of_q, "kv_segment_ids": ids}
    known = functools.partial(rp.attention, scheme=scheme, **options)
    out = attend(scheme, arrays, **options) if hidden else jax.jit(known)(**arrays)
    real = {"q": of_q[0] == 1, "k": ids[0] == 1, "v": ids[0] == 1}
    alone = {name: arrays[name][:, used] for name, used in real.items()}
    expected = oracle.attention(scheme=scheme, params=arrays["params"], **alone)
    assert_close(out[:, real["q"]], expected)


def test_a_cache_counts_segments_in_pieces_as_one_call_does():
    scheme, ids = small("shaw+fire"), np.array([[1, 1, 0, 2, 2, 1, 0, 2, 1]])
    arrays = operands(scheme, 1, 9, 9, 2, 4) | {"kv_segment_ids": ids}
    params, cache, outputs = arrays.pop("params"), rp.Cache.empty(1, 9, 2, 4), []
    step = jax.jit(functools.partial(rp.attention, scheme=scheme, params=params, causal=True))
    for start in (0, 3, 6):
        out, cache = step(**{k: x[:, start : start + 3] for k, x in arrays.items()}, cache=cache)
        outputs.append(out)
    expected = oracle.attention(scheme=scheme, params=params, causal=True, **arrays)
    assert_close(np.hstack(outputs), expected)


@pytest.mark.parametrize(("given", "both_sides"), [(None, False), (True, True)])
def test_causal_t5_spends_all_buckets_on_the_left_unless_told_otherwise(given, both_sides):
    arrays = operands(rp.T5Bias(8, 20), 1, 24, 24, 2, 4)
    expected = oracle.attention(scheme=rp.T5Bias(8, 20, both_sides), causal=True, **arrays)
    assert_close(attend(rp.T5Bias(8, 20, given), arrays, causal=True), expected)


def test_a_layer_takes_a_causal_mask_for_causal_order_as_its_decoding_will():
    x, masks = operands(rp.NoPE(), 1, 12, 12, 1, 8)["q"][:, :, 0], [np.tri(12), np.ones((12, 12))]
    layer = functools.partial(rp.linen.MultiHeadAttention, 2)
    default = layer(position=rp.T5Bias(8, 20))
    variables = random_like(jax.eval_shape(default.init, jax.random.key(0), x))
    apply = jax.jit(lambda mask: default.apply(variables, x, mask=mask))
    for mask, both_sides in zip(masks, (False, True), strict=True):
        explicit = layer(position=rp.T5Bias(8, 20, both_sides))
        assert_close(apply(mask), jax.jit(explicit.apply)(variables, x, mask=mask))


def test_a_prefix_lm_must_say_which_buckets_t5_has():
    x, slots = operands(rp.NoPE(), 1, 12, 12, 1, 8)["q"][:, :, 0], np.arange(12)
    mask = np.tri(12, dtype=bool) | (slots < 11)
    layer = functools.partial(rp.linen.MultiHeadAttention, 2)
    unsaid, said = (layer(position=rp.T5Bias(8, 20, sides)) for sides in (None, True))
    variables = random_like(jax.eval_shape(said.init, jax.random.key(0), x))
    cache = jax.jit(said.clone(decode=True).init)(jax.random.key(0), x)["cache"]

    def decode(layer):
        step = functools.partial(layer.clone(decode=True).apply, mutable="cache")
        prefix, state = step(variables | {"cache": cache}, x[:, :11], causal=False)
        return jax.numpy.hstack([prefix, step(variables | state, x[:, 11:])[0]])

    assert_close(jax.jit(lambda: decode(said))(), jax.jit(said.apply)(variables, x, mask=mask))
    with pytest.raises(rp.InputError, match="bidirectional=True"):
        jax.eval_shape(lambda: decode(unsaid))
    with pytest.raises(rp.InputError, match="bidirectional=True"):
        jax.eval_shape(lambda: unsaid.apply(variables, x, mask=mask))
    padded = np.broadcast_to(slots < 11, (12, 12))
    directed = padded.copy()
    directed[1, 2] = directed[5, 4] = False
    outputs = jax.jit(jax.vmap(lambda mask: unsaid.apply(variables, x, mask=mask)))
    found = np.isnan(outputs(np.stack([mask, padded, directed]))).any((1, 2, 3))
    assert found.tolist() == [True, False, False]


def test_a_window_on_a_grid_is_a_neighbourhood():
    scheme, cells = rp.AxialRoPE(4) + rp.Window(2), np.stack(np.divmod(np.arange(16), 4), -1)[None]
    arrays = operands(scheme, 1, 16, 16, 1, 4)
    out, weights = attend(scheme, arrays, kv_positions=cells, return_weights=True)
    assert np.flatnonzero(weights[0, 0, 5]).tolist() == [0, 1, 2, 4, 5, 6, 8, 9, 10]
    assert_close(out, oracle.attention(scheme=scheme, kv_positions=cells, **arrays))


@pytest.mark.parametrize(
    ("scheme", "queries", "options", "message"),
    [
        (rp.NoPE(), 4, {"kv_segment_ids": np.ones((1, 17), int)}, "give q_segment_ids too"),
        (rp.Sinusoidal(), 17, {}, "acts on a model's input"),
        (rp.Learned() + rp.Shaw(), 17, {}, r"has Learned\(.*acts on a model's input"),
        (rp.RoPE() + rp.SHAPE(), 17, {}, r"has SHAPE\(.*acts on a model's input"),
        (rp.AxialRoPE(4), 17, {}, "17 tokens do not fill a grid of width 4"),
        (rp.GridShaw(8, 4), 17, {}, "17 tokens do not fill a grid of width 4"),
        (rp.CoPE() + rp.RoPE(), 17, {}, r"has CoPE\(.*only in causal attention"),
        (
            rp.GridShaw(),
            17,
            {"kv_positions": np.zeros((1, 17, 2))},
            "real numbers on several axes",
        ),
        (rp.RoPE(), 17, {"kv_positions": np.zeros((1, 17, 2))}, "real numbers on several axes"),
    ],
)
def test_what_would_be_silently_wrong_is_refused_even_under_jit(scheme, queries, options, message):
    with pytest.raises(rp.InputError, match=message):
        attend(scheme, operands(scheme, 1, queries, 17, 1, 4), **options)


def test_the_forget_gates_are_as_exact_after_a_million_tokens():
    """Gates of about a half leave nothing of keys that lie 100 back, so those are the reference."""
    scheme = rp.Forgetting(initial_bias=0)
    arrays = operands(scheme, 1, 4, 2**20, 1, 2)
    near = {name: x if name == "params" else x[:, -100:] for name, x in arrays.items()}
    expected = oracle.attention(scheme=scheme, causal=True, **near)
    assert_close(attend(scheme, arrays, causal=True, implementation="dense"), expected, 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_every_product_of_every_scheme_takes_the_precision(implementation):
    scheme = rp.RoPE(clip=2) + small("xl+fire+inkling+grid+cope+deberta+t5+forgetting")

    def loss(arrays):
        options = dict(causal=True, precision="highest", implementation=implementation)
        return rp.attention(scheme=scheme, **arrays, **options).sum()

    text = jax.jit(jax.grad(loss)).lower(operands(scheme, 1, 10, 10, 2, 4)).as_text()
    products = re.findall(r"stablehlo\.dot_general .*", text)
    assert len(products) > 20 and all("[HIGHEST, HIGHEST]" in x for x in products)


def test_a_gpus_budget_for_dense_attention_is_that_of_one_device():
    def loops(devices):
        mesh = jax.sharding.Mesh(jax.devices()[:devices], ("data",))
        rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
        x = jax.ShapeDtypeStruct((8, 4096, 4, 8), "float32", sharding=rows)
        traced = jax.jit(lambda x: rp.attention(x, x, x)).trace(x)
        return "while" in traced.lower(lowering_platforms=("cuda",)).as_text()

    assert loops(2) and not loops(4)
