"""The schemes that change the product of a query and a key."""

import math

import numpy as np


def rotate(scheme, x, positions):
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


def rope(pairs, scheme, params):
    pairs.rotate = lambda x, positions: rotate(scheme, x, positions)

    def at_clip(q):
        k, zero = rotate(scheme, pairs.k, np.zeros((1, 1))), np.zeros((1, 1))
        far = np.full(pairs.bias.shape, np.nan)
        for t in (-scheme.clip, scheme.clip):
            products = np.einsum("bihd,bjhd->bijh", rotate(scheme, q, zero + t), k)
            far = np.where((-pairs.offset / t > 1)[..., None], products, far)
        return far

    pairs.far = scheme.clip and at_clip


def xpos(pairs, scheme, params):
    share, t = np.arange(0, 1, 2 / pairs.q.shape[-1]), -pairs.offset[..., None, None]
    with np.errstate(over="ignore"):  # Only for keys far after their query, which are hidden.
        fading = np.minimum(((share + 0.4) / 1.4) ** (t / scheme.scale_base), 1e100)
    k = (pairs.k[..., 0::2] - 1j * pairs.k[..., 1::2])[:, None]
    k = k * fading * np.exp(1j * t * scheme.base**-share)
    pairs.product = lambda q: ((q[..., 0::2] + 1j * q[..., 1::2])[:, :, None] * k).real.sum(-1)


def stepped_scale(pairs, scheme, params):
    steps = np.floor((pairs.counts[0] + scheme.start) / scheme.step).clip(0)
    pairs.temperature = 1 + scheme.slope * np.log(1 + steps)[..., None, None]


def pope(pairs, scheme, params):
    d = pairs.q.shape[-1]
    angle = pairs.offset[..., None, None] * scheme.base ** (-np.arange(d) / d)
    cos = np.cos(angle + np.clip(params["phase"], -2 * np.pi, 0))
    k = np.logaddexp(0, pairs.k)[:, None]
    pairs.product = lambda q: (np.logaddexp(0, q)[:, :, None] * k * cos).sum(-1)
