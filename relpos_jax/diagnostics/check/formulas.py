"""The schemes that are checked, as their papers write them: in float64, with a vector per pair.

It reads a scheme's name and fields and calls none of its methods, so it shares no arithmetic with
the back ends. Letters: b batch, i query, j key, h head, d channel.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

Params = dict[str, np.ndarray]


class Pairs:
    """What the formulas add up: logit = scale * (rotated(q + u) . rotated(k) + scaled) + bias."""

    def __init__(self, q: Any, k: Any, v: Any, i: Any, j: Any, edges: Any, causal: bool) -> None:
        """`i` and `j` are the positions of the queries and of the keys."""
        (batch, n, heads, d), m = q.shape, k.shape[1]
        group = np.arange(heads) // (heads // k.shape[2])
        self.q, self.k, self.v = float64(q), float64(k)[:, :, group], float64(v)[:, :, group]
        self.positions, self.offset = (i, j), j[:, None] - i[:, :, None]
        self.edges, self.causal = edges, causal
        self.u = np.zeros((heads, d))
        self.scaled, self.bias = np.zeros((2, batch, n, m, heads))
        self.values: Any = 0.0
        self.rotate: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda x, positions: x

    def content(self) -> np.ndarray:
        q, k = map(self.rotate, (self.q + self.u, self.k), self.positions)
        return np.einsum("bihd,bjhd->bijh", q, k)

    def logits(self, scale: float) -> np.ndarray:
        return (scale * (self.content() + self.scaled) + self.bias).transpose(0, 3, 1, 2)

    def output(self, weights: np.ndarray) -> np.ndarray:
        values = np.broadcast_to(self.values, (*self.bias.shape, self.v.shape[-1]))
        of_keys = np.einsum("bhij,bjhd->bihd", weights, self.v)
        return of_keys + np.einsum("bhij,bijhd->bihd", weights, values)


def _vectors(pairs: Pairs, params: Params, labels: Any) -> None:
    """Equations 3 and 4 of Shaw et al. 2018."""
    if "keys" in params:
        pairs.scaled += np.einsum("bihd,bijhd->bijh", pairs.q, params["keys"][labels])
    if "values" in params:
        pairs.values = pairs.values + params["values"][labels]


def _shaw(pairs: Pairs, scheme: Any, params: Params) -> None:
    left, right = scheme.clip if isinstance(scheme.clip, tuple) else (scheme.clip, scheme.clip)
    _vectors(pairs, params, np.maximum(-left, np.minimum(right, pairs.offset)) + left)


def _graph(pairs: Pairs, scheme: Any, params: Params) -> None:
    _vectors(pairs, params, pairs.edges)


def t5_bucket(offset: Any, num_buckets: int, max_distance: int, bidirectional: bool) -> np.ndarray:
    count = num_buckets // 2 if bidirectional else num_buckets
    start = count * (offset > 0) if bidirectional else 0
    t = np.abs(offset) if bidirectional else np.maximum(-offset, 0)
    exact = count // 2
    steps = (count - exact) * np.log(np.maximum(t, 1) / exact) / math.log(max_distance / exact)
    # Some distances lie exactly on a boundary, where the logarithm may round down.
    wide = np.minimum(count - 1, exact + np.floor(steps + 1e-11).astype(int))
    return start + np.where(t < exact, t, wide)


def _t5(pairs: Pairs, scheme: Any, params: Params) -> None:
    both = not pairs.causal if scheme.bidirectional is None else scheme.bidirectional
    buckets = t5_bucket(pairs.offset, scheme.num_buckets, scheme.max_distance, both)
    pairs.bias += params["bias"][buckets]


def sinusoid(positions: Any, width: int, convention: str) -> np.ndarray:
    m = np.arange(width // 2)
    exponent = m / max(width // 2 - 1, 1) if convention == "tensor2tensor" else 2 * m / width
    angle = np.asarray(positions)[..., None] * 10000.0**-exponent
    sines, cosines = (2 * m, 2 * m + 1) if convention == "interleaved" else (m, m + width // 2)
    out = np.zeros((*np.shape(positions), width))
    out[..., sines], out[..., cosines] = np.sin(angle), np.cos(angle)
    return out


def _xl(pairs: Pairs, scheme: Any, params: Params) -> None:
    t = -pairs.offset
    if scheme.clamp is not None:
        t = np.clip(t, -scheme.clamp, scheme.clamp)
    p = np.tensordot(
        sinusoid(t, len(params["projection"]), "concatenated"), params["projection"], 1
    )
    pairs.u += params["content_bias"]
    pairs.scaled += np.einsum("bihd,bijhd->bijh", pairs.q + params["position_bias"], p)


def _slopes(heads: int) -> np.ndarray:
    power = 2 ** math.floor(math.log2(heads))
    first = [2 ** (-8 * h / power) for h in range(1, power + 1)]
    return np.array(first + [2 ** (-4 * (2 * s - 1) / power) for s in range(1, heads - power + 1)])


def _alibi(pairs: Pairs, scheme: Any, params: Params) -> None:
    pairs.bias -= _slopes(pairs.q.shape[2]) * np.abs(pairs.offset)[..., None]


def _rope(pairs: Pairs, scheme: Any, params: Params) -> None:
    """Of its options, only the base."""

    def rotate(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
        a, b = np.split(x, 2, -1)
        theta = scheme.base ** (-np.arange(a.shape[-1]) / a.shape[-1])
        turned = (a + 1j * b) * np.exp(1j * positions[..., None, None] * theta)
        return np.concatenate([turned.real, turned.imag], -1)

    pairs.rotate = rotate


FORMULAS = {
    "none": lambda pairs, scheme, params: None,
    "shaw": _shaw,
    "graph": _graph,
    "t5": _t5,
    "xl": _xl,
    "alibi": _alibi,
    "rope": _rope,
}


def parts(scheme: Any, params: Any) -> list[tuple[Any, Params]]:
    """Pairs each part of a sum with its own parameters."""
    if not hasattr(scheme, "summands"):
        return [(scheme, params)]
    return [(part, params.get(part.name, {})) for part in scheme.summands]


def float64(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: float64(value) for name, value in tree.items()}
    return np.asarray(tree).astype(np.float64)


def softmax(logits: np.ndarray, seen: Any) -> np.ndarray:
    """A query that sees nothing has weights of zero."""
    logits, any_seen = np.where(seen, logits, -np.inf), seen.any(-1, keepdims=True)
    powers = np.exp(logits - np.where(any_seen, logits.max(-1, keepdims=True), 0))
    return powers / np.where(any_seen, powers.sum(-1, keepdims=True), 1)


def attention(
    q: Any,
    k: Any,
    v: Any,
    scheme: Any,
    params: Any,
    *,
    causal: bool = False,
    kv_positions: Any = None,
    kv_segment_ids: Any = None,
    mask: Any = True,
    edges: Any = None,
    dropout: Any = 1.0,
) -> np.ndarray:
    """As `rp.attention`, whose queries are the last keys. `dropout` multiplies the weights."""
    n, m = q.shape[1], k.shape[1]
    ids = np.ones((1, m), int) if kv_segment_ids is None else kv_segment_ids
    together = (ids[:, :, None] == ids[:, None]) & (ids[:, None] != 0)
    seen = (np.tril(together) if causal else together)[:, None, -n:] & mask
    j = np.tril(together, -1).sum(-1) if kv_positions is None else kv_positions
    pairs = Pairs(q, k, v, j[:, -n:], j, edges, causal)
    for part, own in parts(scheme, float64(params)):
        FORMULAS[part.name](pairs, part, own)
    return pairs.output(softmax(pairs.logits(q.shape[-1] ** -0.5), seen) * dropout)
