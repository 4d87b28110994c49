"""Wrong arguments of `rp.attention` are named or, where `jit` hides them, give NaN."""

import jax
import numpy as np
import pytest

import relpos_jax as rp
from tests.conformance import random_like

X = np.random.default_rng(0).normal(size=(2, 3, 4, 8)).astype(np.float32)
IDS, EDGES = np.ones((2, 3), int), np.zeros((2, 3, 3), int)
KEY = jax.random.key(0)


def with_scheme(scheme, heads=4):
    params = random_like(jax.eval_shape(lambda: scheme.init(KEY, heads, 8)))
    return {"scheme": scheme, "params": params}


WRONG = [
    ("q", {"q": X[0]}),
    ("q", {"q": X.tolist()}),
    ("q", {"q": X.astype(int)}),
    ("q", {"q": X[:, :0]}),
    ("k", {"k": X[:1]}),
    ("k", {"k": X[..., :4]}),
    ("k", {"k": X[:, :, :3], "v": X[:, :, :3]}),
    ("v", {"v": X[:, :2]}),
    ("v", {"v": X[..., :4], **with_scheme(rp.Shaw(2))}),
    ("scheme", {"scheme": "shaw"}),
    ("scheme", {"scheme": rp.Shaw}),
    ("params", {"scheme": rp.Shaw(2)}),
    ("params", with_scheme(rp.T5Bias(), heads=2)),
    ("causal", {"causal": "no"}),
    ("causal", {"causal": np.tri(3, dtype=bool)}),
    ("q_positions", {"q_positions": IDS[0]}),
    ("q_positions", {"q_positions": IDS * 0.5}),
    ("kv_positions", {"kv_positions": IDS[:, :2]}),
    ("q_segment_ids", {"q_segment_ids": IDS}),
    ("kv_segment_ids", {"kv_segment_ids": IDS > 0}),
    ("mask", {"mask": "causal"}),
    ("mask", {"mask": np.tri(3)}),
    ("mask", {"mask": np.tri(2, dtype=bool)}),
    ("edges", {"edges": EDGES[0], **with_scheme(rp.Graph(2))}),
    ("edges", {"edges": EDGES + 2, **with_scheme(rp.Graph(2))}),
    ("edges", {"edges": EDGES - 1, **with_scheme(rp.Graph(2))}),
    ("scale", {"scale": "1"}),
    ("scale", {"scale": np.ones(8)}),
    ("dropout_rate", {"dropout_rate": 1, "dropout_key": KEY}),
    ("dropout_rate", {"dropout_rate": 0.1}),
    ("dropout_key", {"dropout_rate": 0.1, "dropout_key": 0}),
    ("dropout_key", {"dropout_rate": 0.1, "dropout_key": IDS}),
    ("dropout_key", {"dropout_rate": 0.1, "dropout_key": jax.random.split(KEY, 3)}),
    ("broadcast_dropout", {"broadcast_dropout": (0, 1)}),
    ("cache", {"cache": {}}),
    ("cache.keys", {"cache": rp.Cache.empty(1, 5, 4, 8)}),
    ("return_weights", {"return_weights": "no"}),
    ("implementation", {"implementation": "flash"}),
]


@pytest.mark.parametrize(("name", "wrong"), WRONG, ids=[name for name, _ in WRONG])
def test_the_error_begins_with_the_argument(name, wrong):
    with pytest.raises(rp.InputError, match=f"^{name} "):
        rp.attention(**{"q": X, "k": X, "v": X} | wrong)


@pytest.mark.parametrize("implementation", ["dense", "blockwise"])
@pytest.mark.parametrize("label", [-1, 2])
def test_a_label_out_of_range_under_jit_gives_nan_for_its_query(implementation, label):
    edges, graph = EDGES.copy(), with_scheme(rp.Graph(2))
    edges[1, 2, 0] = label

    @jax.jit
    def output_and_gradient(edges):
        def attend(q):
            return rp.attention(q, X, X, **graph, edges=edges, implementation=implementation)

        return attend(X), jax.grad(lambda q: attend(q).sum())(X)

    for x in output_and_gradient(edges):
        assert np.isnan(x).any((2, 3)).tolist() == [[False] * 3, [False, False, True]]
