"""The schemes that say who sees whom, or need to know it. `named` has each with its parameters."""

import math

import numpy as np

from relpos_jax.diagnostics.check.formulas import softmax

SCHEMES = ("window", "chunks", "log_scale", "cope", "soft_cap", "stick_breaking", "sink")


def in_sight(named, i, j, offset, rank):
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


def query_factor(named, seen):
    """What multiplies the queries, [b, i, h, 1]."""
    count = np.maximum(seen.sum(-1).swapaxes(1, 2), 1)[..., None]
    if "log_scale" not in named:
        return np.ones(count.shape)
    scaling = named["log_scale"][0]
    slope = scaling.slope or 1 / math.log(scaling.train_length)
    factor = 1 + slope * np.log(count / scaling.train_length)
    return factor if scaling.shrink else np.maximum(factor, 1)


def of_logits(named, q, logits, seen):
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
    if "sink" in named:
        sink = np.broadcast_to(named["sink"][1]["sink"][:, None, None], (*logits.shape[:-1], 1))
        with_sink = np.concatenate([seen, np.ones(sink.shape, bool)], -1)
        return softmax(np.concatenate([logits, sink], -1), with_sink)[..., :-1]
    return softmax(logits, seen)
