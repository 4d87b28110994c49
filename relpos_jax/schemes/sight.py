"""How far back a query sees, and so what a cache may drop."""

from typing import Any, NamedTuple


class Sight(NamedTuple):
    """A query sees `back` positions before its chunk, and the `first` tokens of its sequence."""

    back: int
    chunk: int = 1
    first: int = 0

    @property
    def room(self) -> int:
        """How many tokens a cache must hold beside those of a call."""
        return self.back + self.chunk + self.first

    def earliest(self, positions: Any) -> Any:
        """The lowest position that queries at these may see, apart from the first tokens."""
        return positions - positions % self.chunk - self.back
