"""`attention` on random shapes, sums of schemes and options."""

import functools
import operator

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import relpos_jax as rp
from tests.conformance import check, operands

pytestmark = pytest.mark.usefixtures("small_tiles")

clips, flags = st.integers(0, 24), st.booleans()
PARTS = st.one_of(
    st.builds(rp.Shaw, clips | st.tuples(clips, clips), flags, flags, flags),
    st.builds(rp.Graph, st.just(4), flags, flags, flags),
    st.builds(rp.T5Bias, st.integers(4, 12), st.integers(7, 30), flags),
    st.builds(rp.TransformerXL, st.none() | st.integers(1, 24)),
    st.builds(rp.RoPE, st.sampled_from([10, 10000]), flags),
    st.builds(rp.ALiBi),
    st.builds(rp.Window, st.tuples(st.integers(1, 24), st.integers(1, 24))),
    st.builds(rp.SoftCap, st.just(2.0)),
    st.builds(rp.Sink),
)


@st.composite
def problems(draw):
    parts = draw(st.lists(PARTS, min_size=1, max_size=3, unique_by=type))
    scheme = functools.reduce(operator.add, parts)
    seed = draw(st.integers(0, 999))
    # NumPy draws the sizes, since hypothesis would spend so few examples on the smallest ones.
    rng = np.random.default_rng(seed)
    batch, kv_heads, group, pairs = map(int, rng.integers(1, 4, 4))
    n, m = (int(rng.choice([1, 2, 7, 8, 9, 16, 17, 25, 34])) for _ in range(2))
    heads = kv_heads * group
    options = {"causal": rng.random() < 0.5, "edges": rng.integers(0, 4, (batch, n, m))}
    if rng.random() < 0.3:
        options["q_positions"] = rng.integers(-9, 40, (batch, n))
        options["kv_positions"] = rng.integers(-9, 40, (1, m))
    if rng.random() < 0.4:
        options["q_segment_ids"] = rng.integers(0, 3, (batch, n))
        options["kv_segment_ids"] = rng.integers(0, 3, (batch, m))
    if rng.random() < 0.4:
        shape = np.where(rng.random(4) < 0.5, (batch, heads, n, m), 1)
        options["mask"] = rng.random(shape[rng.integers(4) :]) < 0.8
    if rng.random() < 0.3 and n * m > 30:
        options |= {"dropout_rate": 0.25, "dropout_key": jax.random.key(seed)}
    return scheme, operands(scheme, batch, n, m, heads, 2 * pairs, kv_heads, seed), options


@pytest.mark.slow
@hypothesis.seed(20)
@hypothesis.settings(
    max_examples=10,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(problems())
def test_random_problems(problem):
    scheme, arrays, options = problem
    for implementation in ["dense", "blockwise"]:
        check(scheme, arrays, implementation, **options)
