import functools

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests import oracle
from tests.conformance import assert_close, check, operands

LENGTH = 5
both = pytest.mark.parametrize("implementation", ["dense", "blockwise"])


def attend(scheme, params, q, k, v, **options):
    run = jax.jit(functools.partial(rp.attention, scheme=scheme, **options))
    return jax.device_get(run(q, k, v, params=params))


def double_loop(q, k, v, params, clip):
    """Equations 3 and 4 for one sequence and one head."""
    out = np.zeros(q.shape)
    for i in range(len(q)):
        rows = [max(-clip, min(clip, j - i)) + clip for j in range(len(k))]
        e = [q[i] @ (k[j] + params["keys"][r, 0]) / len(q[i]) ** 0.5 for j, r in enumerate(rows)]
        for j, r in enumerate(rows):
            out[i] += np.exp(e[j]) / np.exp(e).sum() * (v[j] + params["values"][r, 0])
    return out


@pytest.mark.parametrize("clip", [0, 1, LENGTH - 1, LENGTH + 2])
def test_every_clip_equals_a_double_loop(clip):
    arrays = operands(rp.Shaw(clip), 1, LENGTH, LENGTH, 1, 4)
    out, _ = check(rp.Shaw(clip), arrays, "auto")
    expected = double_loop(*(arrays[name][0, :, 0] for name in "qkv"), arrays["params"], clip)
    assert_close(np.asarray(out)[0, :, 0], expected)


def test_the_row_of_each_pair():
    """Each query sees one key per row of the batch, whose value vector names its table row."""
    x = np.zeros((5, 5, 1, 1), np.float32)
    params = {"values": np.arange(5, dtype=np.float32).reshape(5, 1, 1)}
    mask = np.eye(5, dtype=bool)[:, None, None, :]
    rows = attend(rp.Shaw(2, keys=False), params, x, x, x, mask=mask)[:, :, 0, 0].T
    assert rows[::2].tolist() == [[2, 3, 4, 4, 4], [0, 1, 2, 3, 4], [0, 0, 0, 1, 2]]


@pytest.mark.parametrize(("queries", "keys"), [(3, 3), (2, 5), (1, 4)])
def test_later_keys_get_the_scores_of_their_own_query(queries, keys):
    """The reshaping trick of causal models would hand them those of the next query."""
    offsets = np.arange(-4, 5, dtype=np.float32)
    q = np.arange(1, queries + 1, dtype=np.float32).reshape(1, -1, 1, 1)
    k = np.zeros((1, keys, 1, 1), np.float32)
    params = {"keys": offsets.reshape(-1, 1, 1) / 8}
    _, weights = attend(rp.Shaw(4, values=False), params, q, k, k, return_weights=True)
    slopes = np.diff(np.log(weights[0, 0]), axis=1)
    assert_close(slopes, np.broadcast_to(q[0, :, 0] / 8, slopes.shape))


@both
def test_a_high_score_at_offset_one_copies_the_next_value(implementation):
    q, v = np.ones((1, 5, 1, 1), np.float32), np.arange(5, dtype=np.float32).reshape(1, 5, 1, 1)
    params = {"keys": np.float32([0, 0, 0, 50, 0]).reshape(5, 1, 1)}
    out = attend(rp.Shaw(2, values=False), params, q, 0 * q, v, implementation=implementation)
    assert_close(out.ravel()[:4], np.arange(1, 5))


@both
def test_a_query_that_sees_no_key_gives_zeros_and_no_gradient(implementation):
    arrays = operands(rp.Shaw(1), 1, 1, 3, 1, 1)
    arrays["v"] = np.float32([1, 2, 6]).reshape(1, 3, 1, 1)
    result = check(rp.Shaw(1), arrays, implementation, mask=np.zeros(3, bool))
    assert not any(np.asarray(x).any() for x in jax.tree.leaves(result))


def test_clip_zero_carries_no_order():
    arrays = operands(rp.Shaw(0), 1, LENGTH, LENGTH, 1, 4)
    params = arrays.pop("params")
    plain = oracle.attention(scheme=rp.NoPE(), **arrays)
    assert_close(attend(rp.Shaw(0), params, **arrays), plain + params["values"][0])


def test_under_a_causal_mask_only_the_rows_up_to_offset_zero_learn():
    scheme = rp.Shaw((3, 2))
    _, gradients = check(scheme, operands(scheme, 1, 6, 6, 1, 4), "auto", causal=True)
    for table in jax.device_get(gradients["params"]).values():
        assert table.any(axis=(1, 2)).tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    ("scheme", "shapes"),
    [
        (rp.Shaw(2), {"keys": (5, 1, 4), "values": (5, 1, 4)}),
        (rp.Shaw((3, 0), values=False, per_head=True), {"keys": (4, 6, 4)}),
        (rp.Shaw([1, 1], keys=False), {"values": (3, 1, 4)}),
        (rp.Shaw(2, keys=False, values=False), {}),
        (rp.Graph(7, keys=False, per_head=True), {"values": (7, 6, 4)}),
    ],
)
def test_parameter_shapes(scheme, shapes):
    params = jax.eval_shape(lambda: scheme.init(jax.random.key(0), num_heads=6, head_dim=4))
    assert {name: table.shape for name, table in params.items()} == shapes


def test_initializers():
    def constant(key, shape):
        return jax.numpy.full(shape, 3.0)

    stds = {"glorot": (2 / (33 + 64)) ** 0.5, "normal": 1 / 8, "unit": 1, "zeros": 0, constant: 0}
    schemes = [rp.Shaw(16, per_head=True, initializer=initializer) for initializer in stds]
    drawn = jax.device_get(
        jax.jit(lambda key: [scheme.init(key, 8, 64) for scheme in schemes])(jax.random.key(0))
    )
    for params, std in zip(drawn, stds.values(), strict=True):
        for table in params.values():
            assert table.dtype == np.float32 and table.std() == pytest.approx(std, rel=0.03)
        assert not std or abs(np.corrcoef([x.ravel() for x in params.values()])[0, 1]) < 0.03
    assert np.abs(drawn[0]["keys"]).max() <= (6 / (33 + 64)) ** 0.5
    assert not drawn[3]["keys"].any() and (drawn[4]["keys"] == 3).all()
