"""Whole models against the literal Transformer, which sees each sequence alone."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.models import Decoder, Encoder, EncoderDecoder, Memory, Tokens
from tests.conformance import REGISTERED, assert_close, assert_gradients, small
from tests.models import literal
from tests.models.literal import VOCAB, tiny

slow = pytest.mark.slow
RICH = small("learned+shape+shaw+t5+rope")
IN_SUMS = ("inkling", "window", "log_scale", "deberta", "fire", "forgetting", "grid", "axial_rope")
IN_SUMS += ("sink", "soft_cap", "pope", "chunks", "crowding", "grid_bias", "stepped_scale")
SCHEMES = {
    name: scheme if scheme.stands_alone else small(f"sinusoidal+{name}+shaw")
    for name, scheme in REGISTERED.items()
    if name not in IN_SUMS and not scheme.needs_causal
}

# Rows padded on the left, padded on the right, and packed. Padding holds random ids.
SOURCE_IDS = np.array([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0], [1, 1, 1, 2, 2, 2, 0]])
TARGET_IDS = np.array([[0, 0, 0, *[1] * 6], [*[1] * 7, 0, 0], [*[1] * 5, 2, 2, 2, 0]])
EXAMPLES = [(0, 1), (1, 1), (2, 1), (2, 2)]


def ids(*shape, high=VOCAB):
    return np.random.default_rng(0).integers(0, high, shape)


SOURCE = Tokens(ids(3, 7), SOURCE_IDS, edges=ids(3, 7, 7, high=5))
TARGET = Tokens(ids(3, 9), TARGET_IDS)


def separately(model, variables):
    """The logits of all real target tokens, computed one example at a time."""
    out = []
    for row, segment in EXAMPLES:
        source, target = SOURCE_IDS[row] == segment, TARGET_IDS[row] == segment
        edges = SOURCE.edges[row][source][:, source][None]
        encoded = literal.encode(model, variables, SOURCE.ids[row, source], edges=edges)
        out.append(literal.logits(model, variables, TARGET.ids[row, target], encoded=encoded))
    return np.concatenate(out)


def columns(tokens, start, end):
    return jax.tree.map(lambda x: x[:, start:end], tokens)


def in_steps(model, variables, tokens, state, sizes):
    step, out = jax.jit(functools.partial(model.apply, method="step")), []
    for end, size in zip(np.cumsum(sizes), sizes, strict=True):
        logits, state = step(variables, columns(tokens, end - size, end), state)
        out.append(logits)
    return np.hstack(out)


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        pytest.param(RICH, {}, id="sum"),
        pytest.param(
            small("sinusoidal+graph+xl+alibi+random"),
            dict(norm="post", activation="gelu", num_kv_heads=1),
            id="sum-post-norm-grouped",
        ),
        pytest.param(
            SCHEMES["shaw"],
            dict(implementation="blockwise", num_layers=1),
            id="blockwise",
            marks=slow,
        ),
        pytest.param(
            small("sinusoidal+inkling+window+log_scale,sinusoidal+deberta+fire+forgetting"),
            dict(num_layers=3),
            id="per-layer",
            marks=slow,
        ),
        pytest.param(
            small("sink+soft_cap+chunks+crowding"),
            dict(num_layers=1, decoder_position=small("pope+cope+stick_breaking")),
            id="hooks",
            marks=slow,
        ),
        pytest.param(
            small("grid+axial_rope"),
            dict(num_layers=1, decoder_position=rp.RoPE(clip=3)),
            id="one-for-each-stack",
            marks=slow,
        ),
        *(pytest.param(s, dict(num_layers=1), id=name, marks=slow) for name, s in SCHEMES.items()),
    ],
)
def test_padded_packed_and_cached_translation_equals_each_example_alone(scheme, options):
    model, variables = tiny(EncoderDecoder, scheme, **options)
    expected, real = separately(model, variables), TARGET_IDS != 0

    @jax.jit
    def run(variables):
        return model.apply(variables, SOURCE, TARGET), model.apply(
            variables, SOURCE, 12, method="start"
        )

    forced, state = run(variables)
    assert_close(np.asarray(forced)[real], expected)
    sizes = [3, 1, 1, 3, 1] if scheme is RICH else [1] * 9
    assert_close(in_steps(model, variables, TARGET, state, sizes)[real], expected)


@pytest.mark.parametrize(
    "options", [{}, pytest.param(dict(norm="post", remat=True), marks=slow)], ids=["pre", "post"]
)
def test_packed_gradients_equal_those_of_the_examples_alone(options):
    model, variables = tiny(EncoderDecoder, RICH, num_layers=1, **options)
    labels, real = np.roll(TARGET.ids, 1), TARGET_IDS != 0

    def loss(variables):
        return (
            rp.models.cross_entropy(model.apply(variables, SOURCE, TARGET), labels) * real
        ).sum()

    def literal_loss(variables):
        log_probs = literal.log_softmax(separately(model, variables))
        return -np.take_along_axis(log_probs, labels[real][:, None], 1).sum()

    value, gradients = jax.jit(jax.value_and_grad(loss))(variables)
    assert_close(value, literal_loss(variables))
    assert_gradients(gradients, literal_loss, variables)


def test_a_decoder_takes_given_positions_and_carries_on_from_them():
    model, variables = tiny(Decoder, RICH, num_layers=1)
    tokens, positions = ids(1, 6), np.array([[3, 20, 22, 23, 24, 25]])
    expected = literal.logits(model, variables, tokens[0], positions=positions[0])[None]

    @jax.jit
    def run(variables):
        prompt = Tokens(tokens[:, :3], positions=positions[:, :3])
        first, state = model.apply(variables, prompt, model.start(1, 8), method="step")
        second, _ = model.apply(variables, Tokens(tokens[:, 3:]), state, method="step")
        return first, second, model.apply(variables, Tokens(tokens, positions=positions))

    *steps, whole = run(variables)
    assert_close([np.hstack(steps), whole], [expected, expected])


@pytest.mark.parametrize(
    ("name", "length", "options"),
    [
        ("xl", 4, {}),
        pytest.param("shaw+t5+alibi+rope", 7, dict(norm="post"), marks=slow),
        pytest.param("xl", 2, {}, marks=slow),
        pytest.param("inkling+deberta+forgetting+window+log_scale", 4, {}, marks=slow),
        pytest.param("shaw", 0, {}, marks=slow),
    ],
)
def test_a_memory_is_attention_to_the_latest_tokens_of_earlier_segments(name, length, options):
    model, variables = tiny(Decoder, small(name), **options)
    tokens, slots = ids(1, 12), np.arange(12)
    step = jax.jit(functools.partial(model.apply, method="with_memory"))
    memory, out = Memory.empty(model.arch, 1, length), []
    for segment in np.split(tokens, 4, axis=1):
        logits, memory = step(variables, Tokens(segment), memory)
        out.append(logits)
    window = slots >= (slots // 3 * 3 - length)[:, None]
    assert_close(np.hstack(out)[0], literal.logits(model, variables, tokens[0], mask=window))


def test_padding_takes_no_room_in_a_memory():
    model, variables = tiny(Decoder, small("rope+shaw"), num_layers=1)
    step = jax.jit(functools.partial(model.apply, method="with_memory"))
    tokens, real = ids(1, 8), np.array([[1, 1, 0, 0, 1, 1, 1, 1]])
    memory = step(variables, Tokens(tokens[:, :4], real[:, :4]), Memory.empty(model.arch, 1, 2))[1]
    logits = step(variables, Tokens(tokens[:, 4:], real[:, 4:]), memory)[0]
    assert_close(logits[0], literal.logits(model, variables, tokens[real == 1])[2:])


def test_no_gradient_flows_into_the_memory():
    model, variables = tiny(Decoder, small("alibi"), num_layers=1)

    def remembered(variables):
        empty = Memory.empty(model.arch, 1, 2)
        return (
            model.apply(variables, Tokens(ids(1, 3)), empty, method="with_memory")[1]
            .inputs[0]
            .sum()
        )

    value, gradients = jax.device_get(jax.jit(jax.value_and_grad(remembered))(variables))
    assert value != 0 and not any(x.any() for x in jax.tree.leaves(gradients))


@pytest.mark.parametrize("scheme", [rp.NoPE(), rp.Shaw(0)], ids=["none", "clip-0"])
def test_an_encoder_without_positions_commutes_with_permutations(scheme):
    model, variables = tiny(Encoder, scheme, num_layers=1)
    tokens, order = np.arange(5), np.array([3, 0, 4, 2, 1])
    out = np.asarray(jax.jit(model.apply)(variables, Tokens(np.stack([tokens, tokens[order]]))))
    assert_close(out[0], literal.encode(model, variables, tokens))
    assert_close(out[1], out[0][order])


@pytest.mark.parametrize(
    ("scheme", "owners", "shape"),
    [
        (rp.T5Bias(), [""], (32, 4)),
        (rp.T5Bias(share_layers=False), ["/layer_0", "/layer_1"], (32, 4)),
        (rp.Shaw(2, values=False), ["/layer_0", "/layer_1"], (5, 1, 2)),
        (rp.Shaw(2, values=False, per_head=True, share_layers=True), [""], (5, 4, 2)),
    ],
)
def test_each_stack_or_layer_owns_its_tables_and_cross_attention_has_none(scheme, owners, shape):
    _, variables = tiny(EncoderDecoder, scheme, num_heads=4)
    leaves = [
        (jax.tree_util.keystr(path, simple=True, separator="/"), x.shape)
        for path, x in jax.tree.leaves_with_path(variables["params"])
    ]
    tables = [(path.split("/position/")[0], size) for path, size in leaves if "position" in path]
    assert tables == [(stack + own, shape) for stack in ("decoder", "encoder") for own in owners]


def test_bfloat16_stays_close_at_large_positions():
    model, variables = tiny(Decoder, small("shaw+rope+alibi"), num_layers=1, dtype="bfloat16")
    tokens = Tokens(ids(1, 9), positions=2**20 + np.arange(9)[None])
    out = jax.jit(model.apply)(variables, tokens)
    assert out.dtype == np.float32
    assert_close(out, literal.logits(model, variables, tokens.ids[0])[None], 4e-2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("shaw", dict(dropout=0.3)),
        pytest.param("shaw", dict(attention_dropout=0.3), marks=slow),
        pytest.param("sinusoidal+shape", {}, marks=slow),
        pytest.param("rope+random", {}, marks=slow),
    ],
)
def test_training_noise_depends_on_the_key_of_a_row_alone(name, options):
    model, variables = tiny(Decoder, small(name), num_layers=1, **options)
    tokens = Tokens(ids(1, 6).repeat(3, 0))
    keys = np.uint32([[0, 1], [0, 2], [0, 1]])
    first, second, third = np.asarray(jax.jit(model.apply)(variables, tokens, keys))
    assert_close(third, first, 1e-6)
    assert np.abs(first - second).max() > 1e-2


def test_remat_computes_the_layers_again_in_the_backward_pass():
    def products(remat):
        model, variables = tiny(Decoder, small("shaw"), num_layers=1, remat=remat)
        gradient = jax.grad(lambda variables: model.apply(variables, TARGET).sum())
        return str(jax.make_jaxpr(gradient)(variables)).count("dot_general")

    assert products(True) > products(False)


@slow
def test_remat_changes_no_gradient_even_under_dropout():
    model, variables = tiny(EncoderDecoder, RICH, num_layers=1, dropout=0.2, attention_dropout=0.2)

    def gradients(model):
        def loss(variables):
            return (model.apply(variables, SOURCE, TARGET, jax.random.key(0)) ** 2).mean()

        return jax.jit(jax.grad(loss))(variables)

    assert_close(
        gradients(EncoderDecoder(dataclasses.replace(model.arch, remat=True))), gradients(model)
    )


@slow
def test_vectors_on_a_grid_are_the_tokens_that_they_project_to():
    model, variables = tiny(Encoder, rp.GridShaw(2, 3) + rp.AxialRoPE(3), num_layers=1)
    tokens, order = ids(1, 6), np.array([4, 0, 5, 2, 1, 3])
    expected = literal.encode(model, variables, tokens[0])[None, order]
    cells = np.stack(np.divmod(order, 3), -1)[None]
    patches = Tokens.of_vectors(np.eye(VOCAB, dtype="f")[tokens[:, order]], positions=cells)
    shapes = jax.eval_shape(model.init, jax.random.key(0), patches)["params"]["embedding"]
    embedding = variables["params"]["embedding"]
    embedding["project_vectors"] = {"kernel": embedding["table"] * 8**0.5, "bias": np.zeros(8, "f")}
    assert shapes["project_vectors"]["kernel"].shape == (VOCAB, 8)
    assert_close(jax.jit(model.apply)(variables, patches), expected)


@slow
def test_a_decoder_reads_time_stamps_whole_and_in_steps():
    model, variables = tiny(Decoder, rp.PerLayer([rp.RoPE(100) + rp.ALiBi(), rp.NoPE()]))
    elapsed = np.random.default_rng(0).random((1, 6)).cumsum(1)
    tokens = Tokens(ids(1, 6), positions=rp.Times.of(1_800_000_000 + elapsed))
    expected = literal.logits(model, variables, tokens.ids[0], positions=elapsed[0])[None]
    assert_close(jax.jit(model.apply)(variables, tokens), expected)
    assert_close(in_steps(model, variables, tokens, model.start(1, 8), [2, 2, 2]), expected)


def test_a_scheme_that_no_layer_would_take_is_refused():
    with pytest.raises(rp.InputError, match=r"3 schemes .* num_layers is 2"):
        tiny(Decoder, small("none,none,rope"))
