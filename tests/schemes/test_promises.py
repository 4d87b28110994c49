"""A user's scheme that promises nothing gets the right result."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax import models
from relpos_jax.models import Tokens
from relpos_jax.schemes import Terms
from tests import oracle
from tests.conformance import assert_close, operands, random_like

IDS = np.random.default_rng(0).integers(0, 20, (1, 16))
SEGMENTS = np.array([[1] * 10 + [2] * 6])


@dataclasses.dataclass(frozen=True)
class Stretch(rp.Scheme):
    name = "stretch"

    def reposition(self, positions, segment_ids, keys):
        return 7 * positions


@dataclasses.dataclass(frozen=True)
class StretchedShape(rp.SHAPE):
    """It must not inherit its parent's promise."""

    reposition = Stretch.reposition


@dataclasses.dataclass(frozen=True)
class Progressive(rp.Scheme):
    """Like FIRE, it divides the offset by the query's position."""

    name = "progressive"

    def terms(self, params, num_heads, scale):
        def score(q, i, j):
            return 3 * (j[:, None, None, :] - i[:, None, :, None]) / (1 + i[:, None, :, None])

        return Terms(scores=(jax.tree_util.Partial(score),))


@dataclasses.dataclass(frozen=True)
class Growing(rp.RoPE):
    def rotate(self, x, positions):
        return x * (1 + positions[:, :, None, None] / 8)


def decoder(scheme):
    arch = models.Architecture(20, scheme, features=8, num_heads=2, num_layers=1, mlp_features=8)
    model = models.Decoder(arch)
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), Tokens(IDS)))
    return model, lambda *args, **options: jax.jit(
        lambda *args: model.apply(variables, *args, **options)
    )(*args)


@pytest.mark.parametrize("stretch", [Stretch(), StretchedShape()])
def test_new_positions_reach_the_forward_pass_the_steps_and_the_memory(stretch):
    reader = rp.RoPE() + rp.Shaw(20)
    model, apply = decoder(reader + stretch)
    expected = decoder(reader)[1](Tokens(IDS, positions=7 * np.arange(16)[None]))
    assert_close(apply(Tokens(IDS)), expected)
    assert_close(apply(Tokens(IDS), model.start(1, 16), method="step")[0], expected)
    memory = models.Memory.empty(model.arch, 1, 8)
    for half in (slice(0, 8), slice(8, 16)):
        logits, memory = apply(Tokens(IDS[:, half]), memory, method="with_memory")
        assert_close(logits, expected[:, half])


@pytest.mark.parametrize(
    "scheme", [Progressive() + rp.Shaw(2), Growing(), Progressive() + rp.SHAPE(eval_offset=5)]
)
def test_a_model_gives_true_positions_packed_cached_and_with_memory(scheme):
    model, apply = decoder(scheme)
    given = apply(Tokens(IDS[:, 10:], positions=np.arange(6)[None]))
    assert_close(apply(Tokens(IDS, SEGMENTS))[:, 10:], given)
    assert_close(apply(Tokens(IDS[:, 10:]), model.start(1, 6), method="step")[0], given)
    memory = models.Memory.empty(model.arch, 1, 4)
    assert_close(apply(Tokens(IDS[:, 10:]), memory, method="with_memory")[0], given)


@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
def test_the_function_restarts_positions_in_each_segment(implementation):
    scheme = Progressive() + rp.Shaw(2)
    arrays = operands(scheme, 1, 16, 16, 2, 4)
    options = dict(scheme=scheme, params=arrays.pop("params"), implementation=implementation)
    attend = jax.jit(lambda arrays, **more: rp.attention(**arrays, **options, **more))
    alone = attend({name: x[:, 10:] for name, x in arrays.items()})
    assert_close(attend(arrays, kv_segment_ids=SEGMENTS)[:, 10:], alone)
    last = arrays | {"q": arrays["q"][:, 13:]}
    assert_close(
        attend(last, q_segment_ids=SEGMENTS[:, 13:], kv_segment_ids=SEGMENTS), alone[:, 3:]
    )


def test_a_scheme_that_promises_nothing_counts_the_tokens_of_segments_in_pieces():
    @dataclasses.dataclass(frozen=True)
    class Unpromised(rp.RoPE):
        def rotate(self, x, positions):
            return super().rotate(x, positions)

    arrays, ids = operands(rp.RoPE(), 1, 8, 8, 2, 4), np.array([[0, 2, 1, 2, 0, 1, 1, 2]])
    out = jax.jit(lambda x: rp.attention(scheme=Unpromised(), **x, kv_segment_ids=ids))(arrays)
    assert_close(out, oracle.attention(scheme=rp.RoPE(), **arrays, kv_segment_ids=ids))


def test_new_positions_that_nothing_would_apply_or_read_are_refused():
    with pytest.raises(rp.InputError, match="positions that nothing reads"):
        models.Architecture(20, Stretch())
    with pytest.raises(rp.InputError, match="would do nothing"):
        rp.linen.MultiHeadAttention(2, position=rp.RoPE() + Stretch())

    class Both(rp.RoPE):
        reposition = Stretch.reposition

    layer = rp.linen.MultiHeadAttention(2, position=Both())
    with pytest.raises(rp.InputError, match="give the result as `positions`"):
        jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 3, 8)))
