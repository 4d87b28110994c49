"""The arena's scores as three tables, and what follows from them."""

import csv
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from relpos_jax.metrics import intervals
from relpos_jax.storage import bundled
from relpos_jax.studies.arena.events import MEASURES

Row = dict[str, Any]
SCORES = ("as_trained", "longer")

_TEXT = {"scheme", "event", "spelled", "edge", "fingerprint", "code"}


@dataclasses.dataclass
class Standings:
    """Each table is a CSV file of its name. The scores of a run that diverged are NaN."""

    results: list[Row] = dataclasses.field(default_factory=list)
    """A row for each scheme, event and final seed."""
    trials: list[Row] = dataclasses.field(default_factory=list)
    """A row for each trial, with validation scores alone."""
    costs: list[Row] = dataclasses.field(default_factory=list)
    """A row for each scheme and event."""

    @classmethod
    def stored(cls, folder: Path | None = None) -> "Standings":
        """By default, those that come with the package."""

        def read(name: str) -> list[Row]:
            path = (folder or bundled.folder("results/arena")) / f"{name}.csv"
            with path.open(encoding="utf-8", newline="") as file:
                rows = list(csv.DictReader(file))
            return [{k: x if k in _TEXT else float(x) for k, x in row.items()} for row in rows]

        return cls(*(read(field.name) for field in dataclasses.fields(cls)))

    def write(self, folder: Path) -> None:
        for name, rows in vars(self).items():
            with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
                if rows:
                    writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
                    writer.writeheader()
                    writer.writerows({k: _cell(x) for k, x in row.items()} for row in rows)

    def __add__(self, other: "Standings") -> "Standings":
        return Standings(*(rows + vars(other)[name] for name, rows in vars(self).items()))

    def only(self, events: Sequence[str]) -> "Standings":
        return Standings(
            *([x for x in rows if x["event"] in events] for rows in vars(self).values())
        )

    def of(self, scheme: str, event: str) -> "Standings":
        tables = vars(self.only([event])).values()
        return Standings(*([x for x in rows if x["scheme"] == scheme] for rows in tables))

    def scores(self, scheme: str, event: str, column: str) -> list[float]:
        """Returns a column's value for each seed."""
        return [row[column] for row in self.of(scheme, event).results]

    @property
    def schemes(self) -> list[str]:
        return list(dict.fromkeys(row["scheme"] for row in self.results))

    @property
    def events(self) -> list[str]:
        return [name for name in MEASURES if self.only([name]).results]

    def mean_ranks(self, columns: Sequence[str] = SCORES) -> dict[str, intervals.Estimate]:
        """Returns each scheme's mean over the events and columns, the best first.

        The interval is over the seeds, each of which ranks the schemes by itself.
        """
        ranked = [self._ranks(event, column) for event in self.events for column in columns]
        means = zip(self.schemes, map(intervals.mean, np.mean(ranked, 0).tolist()), strict=True)
        return dict(sorted(means, key=lambda item: item[1].mean))

    def agreement(
        self, again: "Standings", scheme: str, event: str
    ) -> Literal["each seed", "the means", "none"]:
        """Says what agrees when the same seeds are trained again.

        Means agree if they tie, or if the new one is in the stored seeds' 95% prediction interval
        for a mean of as many: their own interval times the root of 2, since both means vary.
        """
        stored, new = (
            MEASURES[event].merit(np.array([x.scores(scheme, event, column) for column in SCORES]))
            for x in (self, again)
        )
        if (np.round(abs(new - stored), 6) <= 1).all():
            return "each seed"
        margins = [max(math.sqrt(2) * (intervals.mean(x).margin or 0), 1) for x in stored]
        return (
            "the means" if (np.round(abs((new - stored).mean(1)), 6) <= margins).all() else "none"
        )

    def _ranks(self, event: str, column: str) -> Float[np.ndarray, "scheme seed"]:
        """A rank is 1, plus 1 for each scheme that is better, plus a half for each that ties."""
        scores = np.array([self.scores(scheme, event, column) for scheme in self.schemes])
        merit = MEASURES[event].merit(scores)
        gaps = np.round(merit[None] - merit[:, None], 6)
        return 0.5 + (gaps > 1).sum(1) + 0.5 * (abs(gaps) <= 1).sum(1)


def _cell(value: Any) -> Any:
    return f"{value:.6g}" if isinstance(value, float) else value
