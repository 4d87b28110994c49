"""What the report adds for language models: the loss by position in long documents."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from relpos_jax.metrics import intervals
from relpos_jax.metrics.intervals import Estimate
from relpos_jax.metrics.tables import plain
from relpos_jax.studies import drawing
from relpos_jax.studies.outcomes import Arm

_STYLES = {"whole": "-", "sliding": "--"}
_TITLE = "Test loss in nats by position in a document, read whole or through a sliding context"


def tables(arms: list[Arm]) -> dict[str, list[dict[str, str]]]:
    """By title, each variant's loss in each bin of positions."""

    def show(x: Estimate) -> str:
        return f"{x.mean:.3f}" + ("" if x.margin is None else f" ± {x.margin:.3f}")

    rows = [
        {"variant": plain(arm.variant.name), "read": way}
        | {f"to {end}": show(loss) for end, loss in losses.items()}
        for arm in arms
        for way, losses in _curves(arm)
    ]
    return {_TITLE: rows} if rows else {}


def figure(arms: list[Arm]) -> Figure | None:
    whole, (axes,) = drawing.panels(1, (5.5, 3))
    lines = {}
    for row, arm in enumerate(arms):
        for way, losses in _curves(arm):
            ends, shade = [*losses], drawing.colour(row)
            means, margins = np.array([(x.mean, x.margin or 0) for x in losses.values()]).T
            (lines[f"{arm.variant.name}, {way}"],) = axes.plot(ends, means, _STYLES[way], c=shade)
            axes.fill_between(ends, means - margins, means + margins, color=shade, alpha=0.15, lw=0)
    axes.set(xlabel="position in the document", ylabel="test loss, and its 95% interval")
    drawing.legend(whole, lines.values(), lines)
    return whole if lines else None


def _curves(arm: Arm) -> Iterator[tuple[str, dict[int, Estimate]]]:
    found = [x for run in arm.finished if (x := run.results.get("by_position"))]
    for way in _STYLES:
        if by_seed := [x[way] for x in found if x[way]]:
            bins = zip(found[0]["ends"], *by_seed, strict=True)
            yield way, {end: intervals.mean(losses) for end, *losses in bins}
