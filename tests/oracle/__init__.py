"""Every scheme and argument of `rp.attention` in literal NumPy, on top of `relpos check`'s few.

Like those, the formulas read a scheme's name and fields and call none of its methods.
"""

import numpy as np

from relpos_jax.diagnostics.check import formulas
from relpos_jax.diagnostics.check.formulas import float64, sinusoid, t5_bucket
from tests.oracle import grids, rotations, terms, weighing
from tests.oracle.rotations import rotate

__all__ = ["FORMULAS", "attention", "float64", "rotate", "sinusoid", "t5_bucket"]

# These do nothing to attention, at least in evaluation.
_IDLE = ("sinusoidal", "learned", "shape", "random", "crowding")

FORMULAS = {
    **formulas.FORMULAS,
    "rope": rotations.rope,
    "xpos": rotations.xpos,
    "pope": rotations.pope,
    "stepped_scale": rotations.stepped_scale,
    "grid": grids.grid,
    "grid_bias": grids.grid_bias,
    "axial_rope": grids.axial_rope,
    "inkling": terms.inkling,
    "deberta": terms.deberta,
    "fire": terms.fire,
    "forgetting": terms.forgetting,
    "kerple": terms.kerple,
    **dict.fromkeys((*weighing.SCHEMES, *_IDLE), formulas.FORMULAS["none"]),
}


class Pairs(formulas.Pairs):
    counts = None
    """The positions, or if they are not plain integers, each token's place in its sequence."""
    inputs = None
    """The layer's, of the queries and of the keys."""
    real = None
    """Which keys are not padding, [#b, j]."""
    factor = None
    """What has multiplied the queries, [b, i, h, 1]."""
    bare_q = None
    """The queries without that factor."""
    far = None
    """Maps q + u to what replaces the rotated product, where that is not NaN."""
    product = None
    """Maps q + u to what replaces the rotated product, if that is not linear in q."""
    temperature = 1.0
    """Multiplies that product, [#b, i, 1, 1]."""
    seen = True
    """What a further scheme lets be seen, [b, h, i, j]."""

    def content(self):
        content, q = super().content(), self.bare_q
        if self.far:
            content = np.where(np.isnan(far := self.far(self.q + self.u)), content, far)
        if self.product:
            more = self.factor[:, :, None, :, 0] - 1
            content = self.product(q + self.u) + more * self.product(q)
        return content * self.temperature


def attention(
    q,
    k,
    v,
    scheme,
    params=None,
    *,
    causal=False,
    q_positions=None,
    kv_positions=None,
    q_segment_ids=None,
    kv_segment_ids=None,
    mask=None,
    edges=None,
    scale=None,
    dropout=1.0,
    return_weights=False,
    bias=0.0,
    q_inputs=None,
    kv_inputs=None,
):
    """Takes the arguments of `rp.attention`. `dropout` multiplies the weights [b, h, i, j]."""
    q, k, v = float64(q), float64(k), float64(v)
    (batch, n, heads, d), m = q.shape, k.shape[1]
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
    if kv_inputs is not None:
        kv_inputs = float64(kv_inputs)
        q_inputs = kv_inputs[:, -n:] if q_inputs is None else float64(q_inputs)

    pairs, every = (
        Pairs(q, k, v, i, j, edges, causal),
        formulas.parts(scheme, float64(params or {})),
    )
    pairs.counts = counts if j.ndim == 3 or j.dtype == float else (i, j)
    pairs.inputs, pairs.real = (q_inputs, kv_inputs), real
    named = {part.name: (part, weights) for part, weights in every}
    offset = counted if pairs.offset.dtype == float else pairs.offset
    seen = seen & weighing.in_sight(named, i, j, offset, pairs.counts[1])[:, None]
    pairs.factor = weighing.query_factor(named, seen)
    pairs.bare_q, pairs.q = q, q * pairs.factor
    for part, own in every:
        assert part.name in FORMULAS, f"Write the formula of {part.name!r} in tests/oracle."
        FORMULAS[part.name](pairs, part, own)

    logits = pairs.logits(d**-0.5 if scale is None else scale) + bias
    weights = weighing.of_logits(named, pairs.q, logits, seen & pairs.seen)
    out = pairs.output(weights * dropout)
    return (out, weights) if return_weights else out


def _counted(of_queries, of_keys, causal):
    """Each segment counts its own keys. Its queries are the last, or level with their slots."""
    n, m = of_queries.shape[1], of_keys.shape[1]

    def count(ids, others, where):
        return ((ids[:, :, None] == others[:, None]) & where).sum(-1) * (ids != 0)

    j = count(of_keys, of_keys, np.tri(m, m, -1, bool))
    if causal:
        return count(of_queries, of_keys, np.tri(n, m, m - n - 1, bool)), j
    return count(of_queries, of_keys, True) - count(
        of_queries, of_queries, np.tri(n, dtype=bool).T
    ), j
