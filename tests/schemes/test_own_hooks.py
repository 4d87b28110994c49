"""Schemes written outside the package, on the hooks that no shipped scheme shows alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.schemes import PairScore, Terms, TokenTable
from tests import oracle
from tests.conformance import assert_close, check, operands
from tests.core.conftest import small_tiles  # noqa: F401
from tests.models import literal

IDS = np.array([[1] * 7 + [2] * 13, [0] * 3 + [1] * 17])
DAMPING = (np.arange(8) / 8 + 0.4) / 1.4


@dataclasses.dataclass(frozen=True)
class Damped(rp.Scheme):
    """As in xPos, a channel's product falls with the distance, too fast to split by i and j."""

    name, shift_invariant, needs_causal = "damped", True, True

    def token_terms(self, params, queries, keys, scale):
        i, j = queries.positions[..., None], keys.positions[..., None]
        return Terms(product=PairScore.of(self.product, i, j))

    def product(self, q, k, i, j):
        return (q * k * DAMPING ** (abs(i - j)[..., None] / 4)).sum(-1)


@dataclasses.dataclass(frozen=True)
class Tempered(rp.Scheme):
    """Llama 4's steps on the queries, and a gate from the layer's input on the keys."""

    name, needs_inputs = "tempered", True

    def init(self, key, num_heads, head_dim):
        return {"gate": jnp.zeros(num_heads * head_dim)}

    def prepare(self, params, queries, keys):
        steps = 1 + jnp.log1p((queries.positions + 1) // 3)
        gates = jax.nn.sigmoid(keys.inputs @ params["gate"])
        return queries.vectors * steps[..., None, None], keys.vectors * gates[..., None, None]


@dataclasses.dataclass(frozen=True)
class FirstTokens(rp.Scheme):
    """A window beside two first tokens, and a bias by the columns of a grid, as in Swin."""

    name = "first_tokens"

    def init(self, key, num_heads, head_dim):
        return {"bias": jnp.zeros((5, num_heads))}

    def token_terms(self, params, queries, keys, scale):
        i, j = queries.positions[..., None], keys.positions[..., None]
        score = PairScore.of(self.bias, i % 3, j % 3, params["bias"])
        return Terms(sees=(PairScore.of(self.sees, i, j),), pair_scores=(score,))

    def sees(self, i, j):
        return (i - j < 4) | (j < 2)

    def bias(self, i, j, table):
        return jnp.moveaxis(table[(i - j + 2)[:, 0]], -1, 1)


@dataclasses.dataclass(frozen=True)
class MeetsKeys(rp.Scheme):
    name, shift_invariant = "meets_keys", True

    def init(self, key, num_heads, head_dim):
        return {"table": jnp.zeros((5, 1, head_dim))}

    def token_terms(self, params, queries, keys, scale):
        return Terms(key_tables=(TokenTable((2, 2), params["table"], keys.vectors),))


def damped(pairs, scheme, params):
    factors = DAMPING ** (abs(pairs.offset)[..., None, None] / 4)
    pairs.product = lambda q: (q[:, :, None] * pairs.k[:, None] * factors).sum(-1)


def tempered(pairs, scheme, params):
    steps = 1 + np.log(1 + np.floor((pairs.positions[0] + 1) / 3))[..., None, None]
    gates = 1 / (1 + np.exp(-pairs.inputs[1] @ params["gate"]))[:, None, :, None]
    product = pairs.product
    pairs.product = lambda q: product(q * steps) * gates


def first_tokens(pairs, scheme, params):
    i, j = pairs.positions[0][:, :, None], pairs.positions[1][:, None]
    pairs.seen = ~((i - j >= 4) & (j >= 2))[:, None]
    pairs.bias += params["bias"][i % 3 - j % 3 + 2]


def meets_keys(pairs, scheme, params):
    rows = params["table"][pairs.offset.clip(-2, 2) + 2]
    pairs.bias += (pairs.k[:, None] * rows).sum(-1)


@pytest.fixture(autouse=True)
def formulas(monkeypatch):
    for formula in (damped, tempered, first_tokens, meets_keys):
        monkeypatch.setitem(oracle.FORMULAS, formula.__name__, formula)


OWN = Damped() + Tempered() + FirstTokens() + rp.Shaw(2) + rp.SoftCap(2.0) + rp.Sink()
TURNED = MeetsKeys() + rp.RoPE(10)


@pytest.mark.parametrize(
    ("scheme", "implementation"),
    [(OWN, "dense"), pytest.param(OWN, "blockwise", marks=pytest.mark.slow), (TURNED, "dense")],
)
def test_packed_rows_are_the_literal_formula(scheme, implementation, small_tiles):  # noqa: F811
    arrays = operands(scheme, 2, 20, 20, 2, 8, kv_heads=1)
    check(scheme, arrays, implementation, causal=True, kv_segment_ids=IDS)


@pytest.mark.slow
def test_they_travel_round_a_ring():
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], ("length",))):
        arrays = operands(OWN, 2, 20, 20, 2, 8)
        check(OWN, arrays, "dense", causal=True, kv_segment_ids=IDS, sequence_axis="length")


@pytest.mark.parametrize(
    ("scheme", "copies"),
    [(OWN, 1), (TURNED, 2), (MeetsKeys(), 1), (rp.RoPE() + rp.ALiBi(), 1)],
    ids=["own", "turned", "unturned", "keys-unread"],
)
def test_a_cache_holds_the_keys_twice_only_for_a_term_that_reads_them_unturned(scheme, copies):
    arrays = operands(scheme, 1, 8, 8, 2, 8)
    params, cache, outputs = arrays.pop("params"), rp.Cache.empty(1, 8, 2, 8), []
    attend = jax.jit(functools.partial(rp.attention, scheme=scheme, params=params, causal=True))
    for start in (0, 4):
        out, cache = attend(**{k: x[:, start : start + 4] for k, x in arrays.items()}, cache=cache)
        outputs.append(out)
    expected = oracle.attention(scheme=scheme, params=params, causal=True, **arrays)
    assert_close(np.hstack(outputs), expected)
    assert len(jax.tree.leaves((cache.keys, cache.kept))) == copies


def test_two_rotations_that_clash_still_give_a_packed_sequence_what_it_gets_alone():
    @dataclasses.dataclass(frozen=True)
    class Second(rp.RoPE):
        name = "second"

    scheme = rp.RoPE(10) + Second(3, interleaved=True)
    x = operands(scheme, 1, 20, 20, 2, 8)["q"]
    packed = jax.jit(lambda x: rp.attention(x, x, x, scheme, kv_segment_ids=IDS[:1]))(x)
    assert_close(packed[:, 7:], jax.jit(lambda x: rp.attention(x, x, x, scheme))(x[:, 7:]))


@pytest.mark.parametrize("base", [rp.Sinusoidal, rp.Learned, rp.SHAPE, rp.RandomPositions])
def test_a_subclass_of_a_scheme_of_the_input_may_act_in_attention_too(base):
    class Both(base):
        def terms(self, params, num_heads, scale):
            return rp.ALiBi().terms(params, num_heads, scale)

    def logits(scheme):
        model, variables = literal.tiny(rp.models.Decoder, scheme, num_layers=1)
        return jax.jit(model.apply)(variables, rp.models.Tokens(np.arange(5)[None]))

    assert_close(logits(Both()), logits(base() + rp.ALiBi()))


class WidensOneSide(rp.NoPE):
    def prepare(self, params, queries, keys):
        return jnp.tile(queries.vectors, 2), keys.vectors


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (WidensOneSide(), "only their last axes, and both alike"),
        (Damped() + rp.RoPE(clip=2), "Two schemes of a sum replace the product"),
        (rp.StickBreaking() + rp.Sink(), "without the softmax"),
    ],
)
def test_hooks_that_cannot_work_together_are_refused(scheme, message):
    with pytest.raises(rp.InputError, match=message):
        jax.eval_shape(
            lambda x: rp.attention(scheme=scheme, causal=True, **x), operands(scheme, 1, 4, 4, 2, 8)
        )
