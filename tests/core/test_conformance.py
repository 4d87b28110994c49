"""The matrix of schemes, situations and back ends that equal the formula, gradients included."""

import itertools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests.compiling import default_jit
from tests.conformance import IN_ATTENTION, VARIANTS, causal_if_needed, check, operands

pytestmark = pytest.mark.usefixtures("small_tiles")

SCHEMES = IN_ATTENTION | VARIANTS
HEAD_DIM = 8


def segments(keys):
    """Two segments and then padding, and padding and then one segment."""
    slots = np.arange(keys)
    return np.stack([(slots < keys - 3) * (1 + (slots > keys * 0.6)), 7 * (slots > keys // 4)])


def two_sided(rng):
    """Many rows: the dense implementation takes a vector per pair from a table that heads share."""
    return dict(batch=3, queries=30, keys=30, heads=3), {}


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
    return dict(batch=2, queries=18, keys=35, heads=2), dict(
        mask=rng.random((2, 1, 1, 35)) < 0.7,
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


def long_causal(rng):
    """Enough blocks of queries for each stage of the causal triangle to have several."""
    return dict(batch=2, queries=70, keys=70, heads=2), dict(causal=True)


def in_pieces(rng):
    """Padding between the tokens, and segments in no order."""
    return dict(batch=2, queries=21, keys=21, heads=2), dict(
        kv_segment_ids=rng.integers(0, 3, (2, 21))
    )


def more_queries(rng):
    ids = dict(q_segment_ids=segments(27), kv_segment_ids=segments(10))
    return dict(batch=2, queries=27, keys=10, heads=2), ids


def causal_more_queries(rng):
    return dict(batch=2, queries=43, keys=19, heads=2), dict(causal=True)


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
    if any(part.needs_key for part in scheme.parts):  # The formula is that of evaluation.
        options = {name: x for name, x in options.items() if "dropout" not in name}
    return operands(scheme, head_dim=HEAD_DIM, **sizes), options | causal_if_needed(scheme)


def fits_the_kernel(scheme):
    refused = {"graph", "deberta", "fire", "forgetting", "window"}
    refused |= {"soft_cap", "chunks", "cope", "stick_breaking", "xpos", "grid_bias"}
    return not any(
        part.name in refused
        or getattr(part, "clamp", 0) is None
        or (part.name == "rope" and part.clip)
        for part in scheme.parts
    )


def cases():
    """Compiling is what takes time, so the sums, which have most terms, get most situations.

    "blockwise@cuda" is the form that blockwise attention takes for that platform, run on the CPU.
    """
    offsets, tokens, hooks, scans = (
        f"every-{x}" for x in ("offset-term", "token-term", "hook", "scan")
    )
    both = ["dense", "blockwise"]
    quick = [
        (["shaw", "window"], [two_sided], ["blockwise"]),
        (IN_ATTENTION, [irregular], ["dense"]),
        ([offsets], [causal_packed], [*both, "pallas"]),
        ([offsets], [two_sided], ["dense", "blockwise@tpu"]),
        ([tokens, hooks, scans, "rope-clipped"], [causal_packed], ["blockwise"]),
    ]
    slow = [
        (SCHEMES, [two_sided], ["blockwise"]),
        (VARIANTS, [causal_packed], ["dense"]),
        ([offsets, tokens, hooks, scans, "shaw+graph"], [irregular], ["blockwise"]),
        ([offsets, hooks, scans, "fire"], [in_pieces], ["blockwise"]),
        (["rope-clipped-yarn", "rope-clipped-window"], [causal_packed], ["blockwise"]),
        (["shaw-clip-0", offsets, "rope-clipped"], [packed_dropped], ["blockwise"]),
        ([offsets], [packed_dropped, in_pieces, large_batch], ["dense"]),
        ([offsets], [masked_dropped, more_queries], both),
        (["shaw", "shaw-per-head-uneven", "shaw+graph"], [two_sided, large_batch], ["dense"]),
        ([tokens, hooks, "shaw-per-head-uneven"], [large_batch], ["dense_cpu"]),
        ([offsets, "shaw+graph"], [irregular], ["dense_cpu"]),
        (["none", "shaw", "t5", "alibi", "for-the-kernel"], [causal_packed], ["pallas"]),
        ([offsets], [two_sided], ["pallas"]),
        ([offsets], [causal_packed], ["blockwise@tpu"]),
        (["shaw-beyond-length", "shaw+graph"], [two_sided], ["blockwise@tpu"]),
        (["shaw-per-head-uneven"], [two_sided], ["dense@tpu", "dense@cuda", "blockwise@cuda"]),
        (["shaw"], [causal_more_queries], ["dense@cuda", "blockwise@cuda"]),
        (["none", "shaw", "cope", "window-wider-than-a-tile"], [long_causal], ["blockwise@cuda"]),
        (["shaw-clip-0", "graph", "xl+rope+shaw"], [causal_packed], ["blockwise@cuda"]),
        (["stick_breaking"], [causal_more_queries], ["blockwise"]),
    ]
    chosen = {}
    for groups, marks in ((slow, pytest.mark.slow), (quick, ())):
        for group in groups:
            chosen |= dict.fromkeys(itertools.product(*group), marks)
    for (name, situation, backend), marks in chosen.items():
        implementation, _, platform = backend.partition("@")
        label = f"{name}-{situation.__name__}-{backend}"
        yield pytest.param(
            SCHEMES[name], situation, implementation, platform, id=label, marks=marks
        )


@pytest.mark.parametrize(
    ("scheme", "situation", "implementation", "platform"), list(cases()), indirect=["platform"]
)
def test_output_and_gradients_are_the_literal_formula(scheme, situation, implementation, platform):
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
