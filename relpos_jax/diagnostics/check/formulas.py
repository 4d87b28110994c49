"""Every scheme as its paper writes it, in float64 NumPy, with one vector per pair of tokens.

It reads a scheme's name and fields and calls none of its methods, so it shares no arithmetic with
the back ends. Letters: b batch, i query, j key, h head, d channel.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

Params = dict[str, np.ndarray]


@dataclasses.dataclass
class Pairs:
    """What the formulas add up: logit = scale * (rotated(q + u) . rotated(k) + scaled) + bias."""

    q: np.ndarray
    offset: np.ndarray
    """j - i, [b, i, j]."""
    edges: np.ndarray | None
    u: np.ndarray
    scaled: np.ndarray
    bias: np.ndarray
    k: np.ndarray
    positions: tuple[np.ndarray, np.ndarray]
    counts: tuple[np.ndarray, np.ndarray]
    """The positions, or if they are not plain integers, each token's place in its sequence."""
    inputs: tuple[Any, Any]
    """The layer's, of the queries and of the keys."""
    real: np.ndarray
    """Which keys are not padding, [#b, j]."""
    factor: np.ndarray
    """What has multiplied the queries, [b, i, h, 1]."""
    causal: bool
    far: Any = None
    """Maps q + u to what replaces the rotated product, where that is not NaN."""
    values: np.ndarray | float = 0.0
    rotate: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda x, positions: x
    seen: np.ndarray | bool = True
    """What a further scheme lets be seen, [b, h, i, j]."""
    product: Any = None
    """Maps q + u to what replaces the rotated product, if that is not linear in q."""
    temperature: np.ndarray | float = 1.0
    """Multiplies that product, [#b, i, 1, 1]."""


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


def alibi_slopes(heads: int) -> np.ndarray:
    power = 2 ** math.floor(math.log2(heads))
    first = [2 ** (-8 * h / power) for h in range(1, power + 1)]
    return np.array(first + [2 ** (-4 * (2 * s - 1) / power) for s in range(1, heads - power + 1)])


def _alibi(pairs: Pairs, scheme: Any, params: Params) -> None:
    pairs.bias -= alibi_slopes(pairs.q.shape[2]) * np.abs(pairs.offset)[..., None]


def rotate(scheme: Any, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """RoPE on x [b, n, h, d]."""
    r, s, base = int(x.shape[-1] * scheme.fraction), scheme.factor, scheme.base
    if scheme.scaling == "ntk":
        base *= s ** (r / (r - 2))
    out, first = x.copy(), x.shape[-1] - r if scheme.last else 0
    for m in range(r // 2):
        theta, gain = base ** (-2 * m / r), 1.0
        if scheme.pair_frequencies:
            theta = scheme.pair_frequencies[m]
        if m >= math.floor(scheme.proportion * r / 2):
            theta = 0.0
        if scheme.scaling == "hope" and theta < 2 * math.pi / scheme.train_length:
            theta = 0.0
        if scheme.scaling == "longrope":
            theta /= (scheme.long_factor if scheme.long else scheme.short_factor)[m]
            gain = math.sqrt(1 + math.log(s) / math.log(scheme.train_length))
        if scheme.scaling == "llama3":
            low, high = scheme.low_freq_factor, scheme.high_freq_factor
            w = np.clip((scheme.train_length * theta / (2 * math.pi) - low) / (high - low), 0, 1)
            theta *= w + (1 - w) / s
        if scheme.scaling == "linear":
            theta /= s
        if scheme.scaling == "yarn":
            fast, slow = (
                r * math.log(scheme.train_length / (2 * math.pi * beta)) / (2 * math.log(base))
                for beta in (scheme.beta_fast, scheme.beta_slow)
            )
            low, high = (math.floor(fast), math.ceil(slow)) if scheme.truncate else (fast, slow)
            low, high = max(low, 0), min(high, r - 1)
            g = np.clip((m - low) / (high - low if high != low else 0.001), 0, 1)
            theta, gain = (1 - g) * theta + g * theta / s, 0.1 * math.log(s) + 1
        p = positions[..., scheme.pair_axes[m]] if np.ndim(positions) == 3 else positions
        gain = scheme.attention_factor or gain
        cos, sin = (gain * f(p * theta)[..., None] for f in (np.cos, np.sin))
        a, b = np.add(first, (2 * m, 2 * m + 1) if scheme.interleaved else (m, m + r // 2))
        out[..., a] = x[..., a] * cos - x[..., b] * sin
        out[..., b] = x[..., a] * sin + x[..., b] * cos
    return out


def _rope(pairs: Pairs, scheme: Any, params: Params) -> None:
    pairs.rotate = lambda x, positions: rotate(scheme, x, positions)

    def at_clip(q: np.ndarray) -> np.ndarray:
        k, zero = rotate(scheme, pairs.k, np.zeros((1, 1))), np.zeros((1, 1))
        far = np.full(pairs.bias.shape, np.nan)
        for t in (-scheme.clip, scheme.clip):
            products = np.einsum("bihd,bjhd->bijh", rotate(scheme, q, zero + t), k)
            far = np.where((-pairs.offset / t > 1)[..., None], products, far)
        return far

    pairs.far = scheme.clip and at_clip


def _inkling(pairs: Pairs, scheme: Any, params: Params) -> None:
    t, narrow = -pairs.offset, pairs.factor * np.tensordot(pairs.inputs[0], params["projection"], 1)
    rows = (
        params["table"][np.clip(t, 0, scheme.extent - 1)]
        * ((t >= 0) & (t < scheme.extent))[..., None]
    )
    pairs.bias += np.einsum("bihc,bijc->bijh", narrow, rows)


def _deberta(pairs: Pairs, scheme: Any, params: Params) -> None:
    t, size, half = -pairs.offset, scheme.num_buckets, scheme.num_buckets // 2
    if scheme.max_distance > size:
        share = np.log(np.maximum(abs(t), 1) / half) / math.log((scheme.max_distance - 1) / half)
        wide = np.sign(t) * (half + np.ceil((half - 1) * share - 1e-11))
        t = np.where(abs(t) <= half, t, wide).astype(int)
    u = np.clip(t + size, 0, 2 * size - 1)
    pairs.scaled += np.einsum("bihd,bijhd->bijh", pairs.q, params["keys"][u])
    pairs.scaled += np.einsum("bjhd,bijhd->bijh", pairs.k, params["queries"][u])


def _fire(pairs: Pairs, scheme: Any, params: Params) -> None:
    c, i = abs(params["c"]), pairs.positions[0][:, :, None]
    reach = np.maximum(i, abs(params["multiple"]) * scheme.threshold)
    x = np.log(1 + c * abs(pairs.offset)) / (np.log(1 + c * reach) + 1e-6)
    hidden = np.maximum(x[..., None] * params["in_kernel"] + params["in_bias"], 0)
    pairs.bias += hidden @ params["out_kernel"]


def _forgetting(pairs: Pairs, scheme: Any, params: Params) -> None:
    logits = pairs.inputs[1] @ params["kernel"] + params["bias"] + scheme.initial_bias
    gates = np.where(pairs.real[..., None], -np.log(1 + np.exp(-logits)), 0)
    n, m = pairs.bias.shape[1:3]
    i, j, token = np.ix_(np.arange(m - n, m), np.arange(m), np.arange(m))
    between = (np.minimum(i, j) < token) & (token <= np.maximum(i, j))
    pairs.bias += np.einsum("ijt,bth->bijh", between.astype(float), gates)


def _cells(pairs: Pairs, scheme: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """For the queries and the keys: their cells, and whether they are in the prefix."""
    return [
        (p if p.ndim == 3 else np.stack(divmod(p - scheme.prefix, scheme.width), -1), in_prefix)
        for p, counts in zip(pairs.positions, pairs.counts, strict=True)
        for in_prefix in [np.isin(counts, range(scheme.prefix))]
    ]


def _grid(pairs: Pairs, scheme: Any, params: Params) -> None:
    (i, i_first), (j, j_first) = _cells(pairs, scheme)
    dy, dx = np.moveaxis(j[:, None] - i[:, :, None], -1, 0)
    # Only padding and the prefix may lie outside the grid.
    rows = params["rows"].take(dy + scheme.height - 1, 0, mode="clip")
    vectors = rows + params["columns"].take(dx + scheme.width - 1, 0, mode="clip")
    on_grid = ~i_first[:, :, None, None] & ~j_first[:, None, :, None]
    pairs.scaled += np.einsum("bihd,bijhd->bijh", pairs.q, vectors) * on_grid


def _grid_bias(pairs: Pairs, scheme: Any, params: Params) -> None:
    (i, i_first), (j, j_first) = _cells(pairs, scheme)
    (dy, dx), h, w = np.moveaxis(i[:, :, None] - j[:, None], -1, 0), scheme.height, scheme.width
    query, key, count = i_first[:, :, None], j_first[:, None], (2 * h - 1) * (2 * w - 1)
    on_grid = (dy + h - 1) * (2 * w - 1) + dx + w - 1
    rows = np.select([query & key, key, query], [count + 2, count + 1, count], on_grid)
    pairs.bias += params["bias"].take(rows, 0, mode="clip")


def _axial_rope(pairs: Pairs, scheme: Any, params: Params) -> None:
    def turn(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
        cells, first = _cells(pairs, scheme)[positions is pairs.positions[1]]
        half = x.shape[-1] // 2
        each = half // cells.shape[-1]
        axis, m = np.divmod(np.arange(half), each)
        turns = np.exp(1j * cells[..., axis] * scheme.base ** (-m / each))
        turns = np.where(first[..., None], 1, turns)[:, :, None]
        turned = (x[..., :half] + 1j * x[..., half:]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    pairs.rotate = turn


def _xpos(pairs: Pairs, scheme: Any, params: Params) -> None:
    share, t = np.arange(0, 1, 2 / pairs.q.shape[-1]), -pairs.offset[..., None, None]
    with np.errstate(over="ignore"):  # Only for keys far after their query, which are hidden.
        fading = np.minimum(((share + 0.4) / 1.4) ** (t / scheme.scale_base), 1e100)
    k = (pairs.k[..., 0::2] - 1j * pairs.k[..., 1::2])[:, None]
    k = k * fading * np.exp(1j * t * scheme.base**-share)
    pairs.product = lambda q: ((q[..., 0::2] + 1j * q[..., 1::2])[:, :, None] * k).real.sum(-1)


def _stepped_scale(pairs: Pairs, scheme: Any, params: Params) -> None:
    steps = np.floor((pairs.counts[0] + scheme.start) / scheme.step).clip(0)
    pairs.temperature = 1 + scheme.slope * np.log(1 + steps)[..., None, None]


def _pope(pairs: Pairs, scheme: Any, params: Params) -> None:
    d = pairs.q.shape[-1]
    angle = pairs.offset[..., None, None] * scheme.base ** (-np.arange(d) / d)
    cos = np.cos(angle + np.clip(params["phase"], -2 * np.pi, 0))
    k = np.logaddexp(0, pairs.k)[:, None]
    pairs.product = lambda q: (np.logaddexp(0, q)[:, :, None] * k * cos).sum(-1)


def _nothing(pairs: Pairs, scheme: Any, params: Params) -> None:
    pass


FORMULAS = {
    "shaw": _shaw,
    "graph": _graph,
    "t5": _t5,
    "xl": _xl,
    "alibi": _alibi,
    "rope": _rope,
    "inkling": _inkling,
    "deberta": _deberta,
    "fire": _fire,
    "forgetting": _forgetting,
    "grid": _grid,
    "axial_rope": _axial_rope,
    "pope": _pope,
    "grid_bias": _grid_bias,
    "xpos": _xpos,
    "stepped_scale": _stepped_scale,
    # These say who sees whom, or need to know it, so `_seen`, `_factor` and `_weights` have them.
    **dict.fromkeys(("window", "chunks", "log_scale"), _nothing),
    **dict.fromkeys(("cope", "soft_cap", "stick_breaking", "sink"), _nothing),
    # These do nothing to attention, at least in evaluation.
    **dict.fromkeys(("none", "sinusoidal", "learned", "shape", "random", "crowding"), _nothing),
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


def attention(
    q: Any,
    k: Any,
    v: Any,
    scheme: Any,
    params: Any = None,
    *,
    causal: bool = False,
    q_positions: Any = None,
    kv_positions: Any = None,
    q_segment_ids: Any = None,
    kv_segment_ids: Any = None,
    mask: Any = None,
    edges: Any = None,
    scale: float | None = None,
    dropout: Any = 1.0,
    return_weights: bool = False,
    bias: Any = 0.0,
    q_inputs: Any = None,
    kv_inputs: Any = None,
) -> Any:
    """Takes the arguments of `rp.attention`. `dropout` multiplies the weights [b, h, i, j]."""
    q, k, v = float64(q), float64(k), float64(v)
    (batch, n, heads, d), m = q.shape, k.shape[1]
    group = np.arange(heads) // (heads // k.shape[2])
    k, v = k[:, :, group], v[:, :, group]
    seen = np.broadcast_to(True if mask is None else mask, (batch, heads, n, m))
    if causal:
        seen = seen & (np.arange(m) <= np.arange(m - n, m)[:, None])
    i, j, real = np.arange(m - n, m)[None], np.arange(m)[None], np.ones((1, m), bool)
    if kv_segment_ids is not None:
        of_query = kv_segment_ids[:, -n:] if q_segment_ids is None else q_segment_ids
        of_key, real = kv_segment_ids[:, None, None, :], kv_segment_ids != 0
        seen = seen & (of_query[:, None, :, None] == of_key) & (of_key != 0)
        i, j = _counted(of_query, kv_segment_ids, causal)
    counts, counted = (i, j), j[:, None] - i[:, :, None]
    if kv_positions is not None:
        i, j = kv_positions[:, -n:], kv_positions
    i = i if q_positions is None else q_positions
    i, j = (np.asarray(x, np.result_type(x, np.int64)) for x in (i, j))
    offset = j[:, None] - i[:, :, None]
    counts = counts if j.ndim == 3 or j.dtype == float else (i, j)

    every = parts(scheme, float64(params or {}))
    named = {part.name: (part, weights) for part, weights in every}
    seen = (
        seen & _seen(named, i, j, counted if offset.dtype == float else offset, counts[1])[:, None]
    )
    factor = _factor(named, seen)

    if kv_inputs is not None:
        kv_inputs = float64(kv_inputs)
        q_inputs = kv_inputs[:, -n:] if q_inputs is None else float64(q_inputs)
    zeros, u, inputs = np.zeros((batch, n, m, heads)), np.zeros((heads, d)), (q_inputs, kv_inputs)
    pairs = Pairs(
        q * factor, offset, edges, u, zeros, +zeros, k, (i, j), counts, inputs, real, factor, causal
    )
    for part, own in every:
        assert part.name in FORMULAS, f"Write the formula of {part.name!r} in {__file__}."
        FORMULAS[part.name](pairs, part, own)
    biased = pairs.q + pairs.u
    content = np.einsum("bihd,bjhd->bijh", pairs.rotate(biased, i), pairs.rotate(k, j))
    if pairs.far:
        content = np.where(np.isnan(far := pairs.far(biased)), content, far)
    if pairs.product:
        content = pairs.product(q + pairs.u) + (factor[:, :, None, :, 0] - 1) * pairs.product(q)
    content = content * pairs.temperature
    logits = (d**-0.5 if scale is None else scale) * (content + pairs.scaled) + pairs.bias
    weights = _weights(named, pairs.q, logits.transpose(0, 3, 1, 2) + bias, seen & pairs.seen)

    kept, of_pairs = weights * dropout, np.broadcast_to(pairs.values, (batch, n, m, *v.shape[2:]))
    out = np.einsum("bhij,bjhd->bihd", kept, v) + np.einsum("bhij,bijhd->bihd", kept, of_pairs)
    return (out, weights) if return_weights else out


def _counted(of_queries: Any, of_keys: Any, causal: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each segment counts its own keys. Its queries are the last, or level with their slots."""
    n, m = of_queries.shape[1], of_keys.shape[1]

    def count(ids: Any, others: Any, where: Any) -> np.ndarray:
        return ((ids[:, :, None] == others[:, None]) & where).sum(-1) * (ids != 0)

    j = count(of_keys, of_keys, np.tri(m, m, -1, bool))
    if causal:
        return count(of_queries, of_keys, np.tri(n, m, m - n - 1, bool)), j
    return count(of_queries, of_keys, True) - count(
        of_queries, of_queries, np.tri(n, dtype=bool).T
    ), j


def _seen(named: dict[str, Any], i: Any, j: Any, offset: Any, rank: Any) -> np.ndarray:
    """Whom the schemes let a query see, [#b, i, j]."""
    (n, m), seen = offset.shape[1:3], np.ones(offset.shape[:3], bool)
    if "window" in named:
        left, right = np.broadcast_to(named["window"][0].size, 2)
        seen &= ((-left < offset) & (offset < right)).reshape(*seen.shape, -1).all(-1)
        seen = seen | (rank < named["window"][0].first)[:, None]
    if "chunks" in named:
        size, left = named["chunks"][0].size, named["chunks"][0].left
        back = i[:, :, None] // size - j[:, None] // size
        seen &= (back >= 0) & (back <= left)
    if "stick_breaking" in named:
        seen &= np.tri(n, m, m - n - 1, bool)
    return seen


def _factor(named: dict[str, Any], seen: np.ndarray) -> np.ndarray:
    """What multiplies the queries, [b, i, h, 1]."""
    count = np.maximum(seen.sum(-1).swapaxes(1, 2), 1)[..., None]
    if "log_scale" not in named:
        return np.ones(count.shape)
    scaling = named["log_scale"][0]
    slope = scaling.slope or 1 / math.log(scaling.train_length)
    factor = 1 + slope * np.log(count / scaling.train_length)
    return factor if scaling.shrink else np.maximum(factor, 1)


def _weights(named: dict[str, Any], q: np.ndarray, logits: Any, seen: np.ndarray) -> np.ndarray:
    """From the logits [b, h, i, j], with all that is added to them."""
    from_j_on = np.tri(logits.shape[-1])
    if "cope" in named:
        table = named["cope"][1]["table"]
        p = np.minimum((seen / (1 + np.exp(-logits))) @ from_j_on, len(table) - 1)
        shares = np.maximum(1 - abs(p[..., None] - np.arange(len(table))), 0)
        logits = logits + np.einsum("bihd,bhijd->bhij", q, shares @ table)
    if "soft_cap" in named:
        logits = named["soft_cap"][0].cap * np.tanh(logits / named["soft_cap"][0].cap)
    if "stick_breaking" in named:
        shares = seen / (1 + np.exp(-logits))
        after_j = (from_j_on - np.eye(len(from_j_on))).T
        return shares * (1 - shares[..., None, :] * after_j).prod(-1)
    logits, any_seen = np.where(seen, logits, -np.inf), seen.any(-1, keepdims=True)
    top = np.where(any_seen, logits.max(-1, keepdims=True), 0)
    total = np.exp(logits - top).sum(-1, keepdims=True)
    if "sink" in named:
        total += np.exp(named["sink"][1]["sink"][:, None, None] - top)
    return np.exp(logits - top) / np.where(any_seen, total, 1)
