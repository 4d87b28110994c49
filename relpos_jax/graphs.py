"""Labels for `Graph`, from an edge list, a tree or a grid.

These run on the host, where bad input can still be refused. Call them as you make a batch.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from relpos_jax.errors import InputError, checks

__all__ = ["Labels", "from_edges", "from_grid", "from_tree"]


class Labels(NamedTuple):
    """`edges[i, j]` labels query i and key j, for `Graph(num_labels)`.

    `num_labels` depends on the options alone, never on the graph, so one table serves a data set.

    >>> edges, num_labels = from_tree([-1, 0, 0])
    >>> edges[None].shape, num_labels  # `attention` takes [batch, n, n]
    ((1, 3, 3), 10)
    """

    edges: Int[np.ndarray, "*b n n"]
    num_labels: int


def from_edges(
    num_nodes: int,
    pairs: ArrayLike,
    types: ArrayLike | None = None,
    *,
    num_types: int = 1,
    directed: bool = True,
) -> Labels:
    """Labels a graph given as `pairs` [edges, 2] of (from, to), each with a type below `num_types`.

    The label of (i, j) is the first of these that applies:

        2 + t               an edge of type t leads from i to j, or either way if not directed
        2 + num_types + t   an edge of type t leads from j to i
        1                   i is j
        0                   otherwise

    That makes 2 + 2 * num_types labels, or 2 + num_types if not directed.

    >>> labels = from_edges(3, [(0, 1)])
    >>> labels.edges.tolist(), labels.num_labels
    ([[1, 2, 0], [3, 1, 0], [0, 0, 1]], 4)
    """
    checks.integer("num_nodes", num_nodes, 1)
    checks.integer("num_types", num_types, 1)
    pairs = _integers("pairs", pairs)
    pairs = pairs.reshape(0, 2) if pairs.shape == (0,) else pairs
    checks.array("pairs", pairs, np.integer, edges=None, ends=2)
    _check_range("pairs", pairs, 0, num_nodes, "number the nodes from 0, or raise num_nodes")
    types = np.zeros(len(pairs), int) if types is None else _integers("types", types)
    checks.array("types", types, np.integer, edges=len(pairs))
    _check_range("types", types, 0, num_types, "number the types from 0, or raise num_types")

    start, end = pairs.T
    edges = np.eye(num_nodes, dtype=np.int32)
    if directed:
        edges[end, start] = 2 + num_types + types
    else:
        start, end = np.sort(pairs).T
        edges[end, start] = 2 + types
    edges[start, end] = 2 + types
    for index in np.flatnonzero(edges[start, end] != 2 + types)[:1]:
        raise InputError(
            f"The pair {tuple(pairs[index].tolist())} has more than one type in types; a pair has "
            "room for one label, so give that combination a type of its own."
        )
    return Labels(edges, 2 + num_types * (2 if directed else 1))


def from_tree(parents: ArrayLike, clip: int = 2) -> Labels:
    """Labels the paths in a tree or forest. `parents` is [..., n], with -1 for a root.

    The path from i to j goes `up` steps to their lowest common ancestor, then `down` steps. Its
    label is min(up, clip) * (clip + 1) + min(down, clip). Nodes of different trees share one more
    label, the last, so there are (clip + 1) ** 2 + 1. Pad a batch with roots.

    >>> labels = from_tree([-1, 0, 0], clip=1)  # 0 self, 1 descendant, 2 ancestor, 3 other
    >>> labels.edges.tolist(), labels.num_labels
    ([[0, 1, 1], [2, 0, 3], [2, 3, 0]], 5)
    """
    checks.integer("clip", clip, 1)
    parents = _integers("parents", parents)
    if not parents.ndim or not parents.shape[-1]:
        raise InputError(f"parents has shape {parents.shape}; give one parent for each node.")
    n = parents.shape[-1]
    _check_range("parents", parents, -1, n, "number the nodes from 0, and give a root -1")

    # lineage[i, a] is 1 if a is i or above it. Floats, since NumPy multiplies those much faster.
    lineage = np.zeros((*parents.shape, n), np.float32)
    above = np.broadcast_to(np.arange(n), parents.shape).copy()
    for _ in range(n):
        *rows, nodes = climbing = np.nonzero(above >= 0)
        if not nodes.size:
            break
        lineage[*climbing, above[climbing]] = 1
        above[climbing] = parents[*rows, above[climbing]]
    for node in np.argwhere(above >= 0)[:1]:
        raise InputError(f"parents{node.tolist()} leads into a cycle; give each tree a root, -1.")

    shared = (lineage @ lineage.swapaxes(-1, -2)).astype(np.int32)
    up = np.minimum(np.diagonal(shared, axis1=-2, axis2=-1)[..., None] - shared, clip)
    apart = (clip + 1) ** 2
    edges = np.where(shared > 0, up * (clip + 1) + up.swapaxes(-1, -2), apart)
    return Labels(edges.astype(np.int32), apart + 1)


def from_grid(height: int, width: int, clip: int = 2) -> Labels:
    """Labels the offsets in a grid whose height * width cells are listed row by row.

    With dy and dx the key's row and column less the query's, each clipped to -clip ... clip, the
    label is (dy + clip) * (2 * clip + 1) + dx + clip. There are (2 * clip + 1) ** 2.

    >>> labels = from_grid(2, 2, clip=1)
    >>> labels.edges[0].tolist(), labels.num_labels
    ([4, 5, 7, 8], 9)
    """
    checks.integer("height", height, 1)
    checks.integer("width", width, 1)
    checks.integer("clip", clip, 0)
    cells = np.indices((height, width), np.int32).reshape(2, -1)
    dy, dx = np.clip(cells[:, None, :] - cells[:, :, None], -clip, clip) + clip
    side = 2 * clip + 1
    return Labels(dy * side + dx, side**2)


def _integers(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} has rows of different lengths; make them equal.") from None
    if array.size and not np.issubdtype(array.dtype, np.integer):
        raise InputError(f"{name} has dtype {array.dtype}; give integers.")
    return array.astype(np.int64)


def _check_range(name: str, values: np.ndarray, low: int, end: int, remedy: str) -> None:
    for wrong in values[(values < low) | (values >= end)][:1]:
        raise InputError(f"{name} holds {wrong}, outside {low} to {end - 1}; {remedy}.")
