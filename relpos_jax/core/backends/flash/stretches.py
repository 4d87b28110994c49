"""Cuts the offsets into stretches, each of which is one call of a kernel, or one band."""

import itertools
from typing import NamedTuple


class Stretch(NamedTuple):
    """The pairs with low <= j - i <= high. None is as far as the arrays go."""

    low: int | None
    high: int | None
    labels: range
    """One for the whole stretch, or one for each diagonal."""
    side: int
    """Which queries and keys meet here: 0 the usual, -1 and 1 those for far keys on that side."""

    @property
    def is_plain(self) -> bool:
        """Whether it is plain attention, but for one row of each table."""
        return len(self.labels) == 1


def cut(
    queries: int,
    keys: int,
    first_query: int,
    seen: tuple[int | None, int | None],
    clip: tuple[int, int],
    far_clip: int | None,
) -> tuple[Stretch, ...]:
    """Covers the offsets from `seen[0]` to `seen[1]`, where query i is in slot `first_query + i`.

    `clip` is that of the tables, and beyond `far_clip` other queries and keys meet.
    """
    left, right = clip
    least, most = 1 - queries - first_query, keys - 1 - first_query
    start = least if seen[0] is None else max(least, seen[0])
    stop = 1 + (most if seen[1] is None else min(most, seen[1]))
    cuts = {1 - left, right} if left + right else set()
    if left + right and stop <= right + 1:
        cuts.discard(right)  # One more diagonal is cheaper than one more kernel.
    if far_clip is not None:
        cuts |= {-far_clip, far_clip + 1}
    edges = [start, *sorted(x for x in cuts if start < x < stop), stop] if start < stop else []

    def stretch(low: int, high: int) -> Stretch:
        first, last = (min(max(x, -left), right) + left for x in (low, high))
        side = 0 if far_clip is None else (low > far_clip) - (high < -far_clip)
        return Stretch(
            None if first == last and low == least else low + first_query,
            None if first == last and high == most else high + first_query,
            range(first, last + 1),
            side,
        )

    return tuple(stretch(low, after - 1) for low, after in itertools.pairwise(edges))
