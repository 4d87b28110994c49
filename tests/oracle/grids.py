"""The schemes for cells of a grid."""

import numpy as np


def _cells(pairs, scheme):
    """For the queries and the keys: their cells, and whether they are in the prefix."""
    return [
        (p if p.ndim == 3 else np.stack(divmod(p - scheme.prefix, scheme.width), -1), in_prefix)
        for p, counts in zip(pairs.positions, pairs.counts, strict=True)
        for in_prefix in [np.isin(counts, range(scheme.prefix))]
    ]


def grid(pairs, scheme, params):
    (i, i_first), (j, j_first) = _cells(pairs, scheme)
    dy, dx = np.moveaxis(j[:, None] - i[:, :, None], -1, 0)
    # Only padding and the prefix may lie outside the grid.
    rows = params["rows"].take(dy + scheme.height - 1, 0, mode="clip")
    vectors = rows + params["columns"].take(dx + scheme.width - 1, 0, mode="clip")
    on_grid = ~i_first[:, :, None, None] & ~j_first[:, None, :, None]
    pairs.scaled += np.einsum("bihd,bijhd->bijh", pairs.q, vectors) * on_grid


def grid_bias(pairs, scheme, params):
    (i, i_first), (j, j_first) = _cells(pairs, scheme)
    (dy, dx), h, w = np.moveaxis(i[:, :, None] - j[:, None], -1, 0), scheme.height, scheme.width
    query, key, count = i_first[:, :, None], j_first[:, None], (2 * h - 1) * (2 * w - 1)
    on_grid = (dy + h - 1) * (2 * w - 1) + dx + w - 1
    rows = np.select([query & key, key, query], [count + 2, count + 1, count], on_grid)
    pairs.bias += params["bias"].take(rows, 0, mode="clip")


def axial_rope(pairs, scheme, params):
    def turn(x, positions):
        cells, first = _cells(pairs, scheme)[positions is pairs.positions[1]]
        half = x.shape[-1] // 2
        each = half // cells.shape[-1]
        axis, m = np.divmod(np.arange(half), each)
        turns = np.exp(1j * cells[..., axis] * scheme.base ** (-m / each))
        turns = np.where(first[..., None], 1, turns)[:, :, None]
        turned = (x[..., :half] + 1j * x[..., half:]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    pairs.rotate = turn
