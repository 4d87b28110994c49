"""Every scheme in every implementation equals its literal formula, gradients included."""

import itertools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests.compiling import default_jit
from tests.conformance import REGISTERED, VARIANTS, check, operands

pytestmark = pytest.mark.usefixtures("small_tiles")

SCHEMES = REGISTERED | VARIANTS
HEAD_DIM = 8


def segments(keys):
    """Two segments and then padding, and padding and then one segment."""
    slots = np.arange(keys)
    return np.stack([(slots < keys - 3) * (1 + (slots > keys * 0.6)), 7 * (slots > keys // 4)])


def two_sided(rng):
    """Many rows: the dense implementation takes a vector per pair from a table that heads share."""
    return dict(batch=3, queries=29, keys=29, heads=3), {}


def causal_packed(rng):
    """Few rows: the dense implementation looks logits up."""
    sizes = dict(batch=2, queries=19, keys=35, heads=2, kv_heads=1)
    return sizes, dict(causal=True, kv_segment_ids=segments(35), scale=0.6)


def irregular(rng):
    """Gapped and unordered positions, a mask per head with an empty row, and dropout."""
    mask = rng.random((2, 4, 13, 21)) < 0.7
    mask[:, 1, 5] = False
    return dict(batch=2, queries=13, keys=21, heads=4, kv_heads=2), dict(
        causal=True,
        q_positions=rng.integers(0, 30, (2, 13)),
        kv_positions=rng.integers(0, 3, (2, 21)).cumsum(1),
        mask=mask,
        dropout_rate=0.3,
        dropout_key=jax.random.key(3),
    )


def masked_dropped(rng):
    """Default positions, under a mask of keys and one dropout mask for all rows and heads."""
    return dict(batch=2, queries=18, keys=33, heads=2), dict(
        mask=rng.random((2, 1, 1, 33)) < 0.7,
        dropout_rate=0.3,
        dropout_key=jax.random.key(4),
        broadcast_dropout=True,
    )


def packed_dropped(rng):
    """What a training pipeline passes: packed rows with their positions, and dropout."""
    ids = segments(35)
    return dict(batch=2, queries=35, keys=35, heads=4, kv_heads=2), dict(
        kv_segment_ids=ids,
        kv_positions=np.arange(35) - np.choose(ids % 7, [9, 0, 22]),
        dropout_rate=0.3,
        dropout_key=jax.random.key(5),
    )


def more_queries(rng):
    ids = dict(q_segment_ids=segments(27), kv_segment_ids=segments(10))
    return dict(batch=2, queries=27, keys=10, heads=2), ids


def large_batch(rng):
    """So many rows that even tables per head give vectors per pair; and one row of positions."""
    positions = rng.integers(1, 3, (1, 9)).cumsum(1)
    return dict(batch=9, queries=9, keys=9, heads=2), dict(kv_positions=positions)


def prepare(scheme, situation):
    rng = np.random.default_rng(0)
    sizes, options = situation(rng)
    if any(part.needs_edges for part in scheme.parts):
        rows = 1 if situation in (two_sided, large_batch) else sizes["batch"]
        options["edges"] = rng.integers(0, 5, (rows, sizes["queries"], sizes["keys"]))
    return operands(scheme, head_dim=HEAD_DIM, **sizes), options


def fits_the_kernel(scheme):
    refused = {"graph", "deberta", "fire", "forgetting", "window"}
    return not any(
        part.name in refused
        or getattr(part, "clamp", 0) is None
        or (part.name == "rope" and part.clip)
        for part in scheme.parts
    )


def cases():
    """Compiling is what takes time, so the sums, which have most terms, get most situations."""
    in_attention = [name for name, scheme in REGISTERED.items() if scheme.in_attention]
    sums = ["every-offset-term", "shaw+graph", "xl+rope+shaw"]
    both, every = ["dense", "blockwise"], ["dense", "blockwise", "pallas_tpu"]
    quick = [
        (REGISTERED, [two_sided], both),
        (sums[:1], [causal_packed], every),
        (sums[:2], [irregular], both),
        (["every-token-term"], [causal_packed], ["blockwise"]),
    ]
    slow = [
        (in_attention, [causal_packed], every),
        (VARIANTS, [two_sided], both),
        (["shaw", "shaw-clip-0", *sums[:1]], [packed_dropped], both),
        ([*in_attention, *VARIANTS], [causal_packed, irregular], ["dense"]),
        (sums, [causal_packed, irregular], both),
        (sums, [large_batch], ["dense"]),
        (["every-token-term", "for-the-kernel"], [irregular], ["blockwise"]),
        (["every-token-term"], [large_batch], ["dense_cpu"]),
        (["for-the-kernel", "window-wider-than-a-tile"], [causal_packed], every),
        (sums[:1], [two_sided, masked_dropped, more_queries], every),
    ]
    chosen = {}
    for groups, marks in ((slow, pytest.mark.slow), (quick, ())):
        for group in groups:
            chosen |= dict.fromkeys(itertools.product(*group), marks)
    for (name, situation, implementation), marks in chosen.items():
        if "pallas" not in implementation or (
            fits_the_kernel(SCHEMES[name]) and situation is not masked_dropped
        ):
            label = f"{name}-{situation.__name__}-{implementation}"
            yield pytest.param(SCHEMES[name], situation, implementation, id=label, marks=marks)


@pytest.mark.parametrize(("scheme", "situation", "implementation"), list(cases()))
def test_output_and_gradients_are_the_literal_formula(scheme, situation, implementation):
    arrays, options = prepare(scheme, situation)
    check(scheme, arrays, implementation, **options)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
@pytest.mark.optimised
def test_fully_optimised_code_is_right_too(implementation):
    scheme = SCHEMES["every-offset-term"]
    arrays, options = prepare(scheme, causal_packed)
    check(scheme, arrays, implementation, jit=default_jit, **options)


@pytest.mark.parametrize(
    ("name", "situation"),
    [(name, two_sided) for name, scheme in SCHEMES.items() if not fits_the_kernel(scheme)]
    + [("shaw", situation) for situation in (irregular, masked_dropped, large_batch)],
)
def test_the_kernel_raises_where_it_cannot_comply(name, situation):
    arrays, options = prepare(SCHEMES[name], situation)
    with pytest.raises(rp.InputError, match="'pallas' does not support"):
        jax.eval_shape(
            lambda x: rp.attention(scheme=SCHEMES[name], implementation="pallas", **x, **options),
            arrays,
        )
