"""Under a window or chunks a small cache never fills, and gives what one call gives."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.schemes import Terms
from tests import oracle
from tests.conformance import IN_ATTENTION, assert_close, operands, small

IDS = np.array(
    [[1] * 24, [0] * 3 + [2] * 9 + [0] * 6 + [2] * 6, [1] * 7 + [3] * 2 + [4] * 11 + [7] * 3 + [0]]
)
ONES = np.ones((1, 3, 1, 2), np.float32)


def streamed(scheme, arrays, capacity, count, **options):
    """Feeds `count` tokens at a time."""
    params = arrays.pop("params")

    @jax.jit
    def step(cache, tokens):
        return rp.attention(scheme=scheme, params=params, cache=cache, **tokens, **options)

    batch, length, heads, width = arrays["k"].shape
    cache, outputs = rp.Cache.empty(batch, capacity, heads, width), []
    for start in range(0, length, count):
        out, cache = step(cache, {name: x[:, start : start + count] for name, x in arrays.items()})
        outputs.append(out)
    return np.hstack(outputs)


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("scheme", "capacity"),
    [
        (rp.Window(4, first=2) + small("rope+shaw+log_scale+stick_breaking"), 8),
        slow(rp.Window(4) + small("forgetting+cope+sink+inkling+deberta+fire+pope+xl"), 6),
        slow(rp.Chunks(4, left=1) + rp.RoPE(clip=2) + small("t5+alibi+soft_cap"), 10),
        slow(rp.Chunks(5) + rp.Window(2, first=4), 11),
    ],
)
def test_padded_and_packed_rows_stream_through_the_least_room(scheme, capacity):
    arrays = operands(scheme, 3, 24, 24, 2, 8) | {"kv_segment_ids": IDS}
    expected = oracle.attention(scheme=scheme, causal=True, **arrays)
    assert_close(streamed(scheme, arrays, capacity, 3, causal=True), expected)


def test_every_scheme_of_the_package_says_whether_keys_may_be_dropped():
    assert [name for name, x in IN_ATTENTION.items() if x.pairwise is None] == []


@pytest.mark.parametrize(
    ("ids", "positions", "right"),
    [
        ([1, 1, 1, 2, 2, 2, 2, 2, 1], [0, 1, 2, 0, 1, 2, 3, 4, 3], 8),
        ([1] * 9, [0, 1, 2, 3, 4, 5, 6, 2, 8], 7),
    ],
    ids=["a segment comes back", "a position comes back"],
)
def test_a_query_that_would_miss_a_dropped_key_gives_nan(ids, positions, right):
    arrays = operands(rp.Window(3), 1, 9, 9, 1, 2)
    arrays |= {"kv_segment_ids": np.array([ids]), "kv_positions": np.array([positions])}
    expected = oracle.attention(scheme=rp.Window(3), causal=True, **arrays)
    out = streamed(rp.Window(3), arrays, 3, 1, causal=True)
    assert_close(out[:, :right], expected[:, :right])
    assert np.isnan(out[:, right]).all()


@dataclasses.dataclass(frozen=True)
class Own(rp.Scheme):
    name = "own"

    def token_terms(self, params, queries, keys, scale):
        return Terms()


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        (rp.Window(3), {}, "had to drop keys.*room for 3 and one call"),
        (rp.Window(1) + Own(), {}, r"cannot drop.*Own\(\) does not promise"),
        (rp.Window(1, first=1) + rp.Forgetting(), {"kv_inputs": ONES[:, :, 0]}, "since Forgetting"),
        (rp.Window(1), {"mask": np.ones(4, bool)}, "`mask` goes by its slots"),
        (rp.Window(1), {"kv_positions": np.ones((1, 3, 2), int)}, "several axes"),
        (rp.Chunks(2), {"causal": False}, "ended inside a chunk of 2"),
    ],
)
def test_what_cannot_stream_is_refused_by_name(scheme, options, message):
    params = scheme.init(jax.random.key(0), 1, 2)
    call = functools.partial(rp.attention, ONES, ONES, ONES, scheme, params)
    call = functools.partial(call, **{"causal": True} | options)
    _, cache = jax.jit(call)(cache=rp.Cache.empty(1, 4, 1, 2))
    with pytest.raises(rp.InputError, match=message):
        call(cache=cache)
