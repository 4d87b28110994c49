"""`rp.testing.check_scheme` passes a sound scheme, and each of its checks can fail."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import relpos_jax as rp
from relpos_jax.core.backends import blockwise
from relpos_jax.schemes import PairScore, Terms
from relpos_jax.testing import check_scheme
from tests.conformance import override, small

pytestmark = pytest.mark.slow


@dataclasses.dataclass(frozen=True)
class Mine(rp.Scheme):
    name = "mine"


class Stretching(Mine):
    keeps_offsets = True

    def reposition(self, positions, segment_ids, keys):
        return 2 * positions


class Absolute(Mine):
    shift_invariant = True

    def rotate(self, x, positions):
        return x * jnp.cos(positions)[..., None, None]


class CountsTheCall(Mine):
    """Takes positions from the shape, which is 1 in decoding."""

    def rotate(self, x, positions):
        return x * jnp.cos(jnp.arange(x.shape[1]))[:, None, None]


class ByToken(Mine):
    def token_terms(self, params, queries, keys, scale):
        of_keys = self.of_keys(keys)[..., None]
        return Terms(pair_scores=(PairScore.of(lambda _, x: x, (), of_keys),))


class ReadsSlots(ByToken):
    def of_keys(self, keys):
        return jnp.cos(keys.slots)[None]


class PromisesNotToReadSlots(ReadsSlots):
    pairwise = True


class CountsPadding(ByToken):
    def of_keys(self, keys):
        return jnp.cos(keys.positions + jnp.cumsum(~keys.real, axis=1))


class Root(Mine):
    """The square root has no gradient at a distance of zero."""

    def init(self, key, num_heads, head_dim):
        return {"rate": jnp.ones(())}

    def terms(self, params, num_heads, scale):
        return Terms(scores=(jax.tree_util.Partial(self.score, params["rate"]),))

    def score(self, rate, q, i, j):
        return -jnp.sqrt(jnp.abs(rate * (i[:, :, None] - j[:, None])))[:, None]


class SeesItsTile(Root):
    def score(self, rate, q, i, j):
        return jnp.cos(j)[:, None, None] * (j.shape[1] > 20) * rate


class DrawsByTile(Mine):
    needs_key = True

    def token_terms(self, params, queries, keys, scale):
        if keys.random_keys is None:
            return Terms()
        return Terms(maps=(PairScore(self.noisy),))

    def noisy(self, logits):
        return logits + jax.random.normal(jax.random.key(0), logits.shape[2:])


class MapsByCall(Mine):
    """A map must work pair by pair."""

    def terms(self, params, num_heads, scale):
        return Terms(maps=(PairScore(jax.nn.standardize),))


class Rounds(Mine):
    def rotate(self, x, positions):
        return x * (1 + 3 * ((positions + 2**12).astype(x.dtype) % 2))[..., None, None]


class Unbuildable(Mine):
    shift_invariant = None

    def init(self, key, num_heads, head_dim):
        return {"table": jnp.zeros(num_heads) + jnp.zeros(head_dim)}


@pytest.fixture(autouse=True)
def tiles(monkeypatch):
    override(monkeypatch, blockwise, "TILE", 16)


@pytest.mark.parametrize(
    "names", ["inkling+window+shape+sinusoidal", "pope+cope+chunks+soft_cap+sink+crowding"]
)
def test_sound_schemes_pass(names):
    check_scheme(small(names), length=40)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Stretching, "the promise keeps_offsets is true"),
        (Absolute, "the promise shift_invariant is true"),
        (PromisesNotToReadSlots, "the promise pairwise is true"),
        (Unbuildable, "a model can be built"),
        (CountsTheCall, "cached equals full"),
        (MapsByCall, "cached equals full"),
        (ReadsSlots, "packed equals alone"),
        (CountsPadding, "padded equals alone"),
        (Root, "gradients are finite"),
        (SeesItsTile, "the back ends agree"),
        (DrawsByTile, "the back ends agree in training"),
        (Rounds, "bfloat16 holds"),
    ],
)
def test_a_broken_scheme_fails_the_property_that_it_breaks(kind, name):
    with pytest.raises(AssertionError, match=f"fails the property '{name}'"):
        check_scheme(kind(), length=40)
