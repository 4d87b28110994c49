"""The schemes that add to the logits."""

import math

import numpy as np


def inkling(pairs, scheme, params):
    t, narrow = -pairs.offset, pairs.factor * np.tensordot(pairs.inputs[0], params["projection"], 1)
    rows = (
        params["table"][np.clip(t, 0, scheme.extent - 1)]
        * ((t >= 0) & (t < scheme.extent))[..., None]
    )
    pairs.bias += np.einsum("bihc,bijc->bijh", narrow, rows)


def deberta(pairs, scheme, params):
    t, size, half = -pairs.offset, scheme.num_buckets, scheme.num_buckets // 2
    if scheme.max_distance > size:
        share = np.log(np.maximum(abs(t), 1) / half) / math.log((scheme.max_distance - 1) / half)
        wide = np.sign(t) * (half + np.ceil((half - 1) * share - 1e-11))
        t = np.where(abs(t) <= half, t, wide).astype(int)
    u = np.clip(t + size, 0, 2 * size - 1)
    pairs.scaled += np.einsum("bihd,bijhd->bijh", pairs.q, params["keys"][u])
    pairs.scaled += np.einsum("bjhd,bijhd->bijh", pairs.k, params["queries"][u])


def fire(pairs, scheme, params):
    c, i = abs(params["c"]), pairs.positions[0][:, :, None]
    reach = np.maximum(i, abs(params["multiple"]) * scheme.threshold)
    x = np.log(1 + c * abs(pairs.offset)) / (np.log(1 + c * reach) + 1e-6)
    hidden = np.maximum(x[..., None] * params["in_kernel"] + params["in_bias"], 0)
    pairs.bias += hidden @ params["out_kernel"]


def forgetting(pairs, scheme, params):
    logits = pairs.inputs[1] @ params["kernel"] + params["bias"] + scheme.initial_bias
    gates = np.where(pairs.real[..., None], -np.log(1 + np.exp(-logits)), 0)
    n, m = pairs.bias.shape[1:3]
    i, j, token = np.ix_(np.arange(m - n, m), np.arange(m), np.arange(m))
    between = (np.minimum(i, j) < token) & (token <= np.maximum(i, j))
    pairs.bias += np.einsum("ijt,bth->bijh", between.astype(float), gates)


def kerple(pairs, scheme, params):
    """The logarithmic form, which the tutorial adds from outside the package."""
    a, p = (np.log1p(np.exp(params[name])) for name in "ap")
    pairs.bias -= p * np.log(1 + a * np.abs(pairs.offset)[..., None])
