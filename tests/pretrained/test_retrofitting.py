import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax import traverse_util

import relpos_jax as rp
from relpos_jax import pretrained
from relpos_jax.errors import InputError
from relpos_jax.models import Tokens
from tests.conformance import random_like

IDS = np.random.default_rng(0).integers(5, 200, (2, 9))
logits = jax.jit(pretrained.Model.logits)


@pytest.fixture(scope="module")
def load(folders):
    return functools.cache(lambda family: pretrained.load(folders(family)))


def as_if_trained(model, original):
    kept = dict(jax.tree.leaves_with_path(original.params))
    return model.replace(
        params=jax.tree.map_with_path(lambda at, x: kept.get(at, x), random_like(model.params))
    )


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("gpt2", rp.Shaw(3) + rp.T5Bias() + rp.TransformerXL() + rp.SHAPE(20)),
        pytest.param("bert", rp.Graph(3) + rp.T5Bias(share_layers=False), marks=pytest.mark.slow),
        pytest.param("gpt2", rp.Inkling(4) + rp.FIRE() + rp.DeBERTa(4, 9), marks=pytest.mark.slow),
        pytest.param("t5", rp.Shaw(3, per_head=True), marks=pytest.mark.slow),
    ],
)
def test_outputs_are_unchanged_until_the_new_tables_are(load, caplog, family, scheme):
    original = load(family)
    model = pretrained.retrofit(original, scheme)
    inputs = [Tokens(IDS)] * (2 if family == "t5" else 1)
    before = logits(original, *inputs)
    if family == "bert":
        inputs = [Tokens(IDS, edges=(IDS[:, None] + IDS[..., None]) % 3)]
    np.testing.assert_allclose(logits(model, *inputs), before, atol=1e-5)
    assert np.abs(logits(as_if_trained(model, original), *inputs) - before).max() > 0.1
    assert not caplog.messages


@pytest.mark.slow
def test_zeros_are_not_a_dead_end(load):
    model = pretrained.retrofit(load("gpt2"), rp.Shaw(3) + rp.T5Bias() + rp.TransformerXL())
    gradient = jax.jit(jax.grad(lambda model: model.logits(Tokens(IDS)).var()))(model)
    sizes = {
        "/".join(path[-2:]): np.abs(x).max()
        for path, x in traverse_util.flatten_dict(gradient.params).items()
        if "position" in path
    }
    # It multiplies the projection, so it starts to learn one step later.
    assert sizes.pop("xl/position_bias") == 0
    assert len(sizes) == 5 and min(sizes.values()) > 1e-4


def test_schemes_without_tables_say_that_they_act_at_once(load, caplog):
    model = pretrained.retrofit(load("gpt2"), rp.ALiBi() + rp.RoPE() + rp.NoPE())
    for scheme in (rp.SHAPE(9), rp.SHAPE(9, eval_offset=1), rp.RandomPositions(64, eval_length=8)):
        pretrained.retrofit(load("gpt2"), scheme)
    warned = [message.split("(")[0] for message in caplog.messages]
    assert warned == ["ALiBi", "RoPE", "SHAPE", "RandomPositions"]
    assert jax.tree.structure(model.params) == jax.tree.structure(load("gpt2").params)


def test_the_gate_scales_each_row_and_at_zero_leaves_no_absolute_position(load):
    model = as_if_trained(pretrained.retrofit(load("gpt2"), rp.Shaw(3)), load("gpt2"))
    positions = np.arange(9) + np.zeros((2, 1), int)
    gated = logits(model, Tokens(IDS, positions=positions, gate=np.array([0.25, 0.0])))

    scaled = jax.tree.map_with_path(lambda at, x: x / 4 if "learned" in str(at) else x, model)
    expected = logits(scaled, Tokens(IDS, positions=positions, gate=np.ones(2)))
    np.testing.assert_allclose(gated[0], expected[0], atol=1e-5)
    far = logits(pretrained.faded(model), Tokens(IDS, positions=positions + 5000))
    np.testing.assert_allclose(gated[1], far[1], atol=1e-5)
    assert np.abs(gated[0] - far[0]).max() > 0.1


def test_a_fade_does_not_take_a_scheme_s_part_in_attention_away_with_its_embedding(load):
    class Both(rp.Learned):
        def terms(self, params, num_heads, scale):
            return rp.ALiBi().terms(params, num_heads, scale)

    model = load("gpt2")
    with pytest.raises(InputError, match="also acts in attention"):
        pretrained.faded(model.replace(arch=dataclasses.replace(model.arch, position=Both(64))))


@pytest.mark.parametrize(
    ("family", "scheme", "message"),
    [
        ("gpt2", rp.Sinusoidal(), "is an absolute scheme"),
        ("gpt2", "shaw", "give a scheme"),
        ("gpt2", rp.SHAPE(64), "beyond its table"),
        ("t5", rp.T5Bias(), "already has the scheme t5"),
    ],
)
def test_what_cannot_be_added(load, family, scheme, message):
    with pytest.raises(InputError, match=message):
        pretrained.retrofit(load(family), scheme)
