"""The arena's one page, and its picture."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from relpos_jax.metrics import intervals
from relpos_jax.metrics.tables import markdown, plain
from relpos_jax.studies import drawing
from relpos_jax.studies.arena.entrants import CONTROL, SEEDS, TRIALS
from relpos_jax.studies.arena.events import MEASURES, Event
from relpos_jax.studies.arena.standings import SCORES, Standings

FILES = ("report.md", "standings.png", "results.csv", "trials.csv", "costs.csv")

_COLUMNS = """\
The first three columns are ranks, of which 1 is the best. The others are mean scores: a perplexity
for the novels and the chorales, where lower is better, and elsewhere the percent wholly right."""

_METHOD = f"""\
In each event, each scheme had {TRIALS} trials, spread over the learning rate and its main option.
The mean of two validation scores chose among them: one as trained, and one on inputs that are
longer, but less so than the test's. Then {len(SEEDS)} fresh seeds trained with those settings. A ±
is Student's 95% interval over these seeds, and does not cover the luck of the tuning. A rate marked
* was at an edge of its grid, so one beyond it might do better.

Each seed ranks the schemes in each event twice, as trained and on longer inputs. Scores tie if they
are within 2 points of accuracy, or half a percent of perplexity, and a run that diverged is last.
Time is that of a training step's gradient, over that of `none`, and MiB its temporary memory."""


@drawing.style()
def write(
    standings: Standings,
    control: Standings,
    events: Sequence[Event],
    newcomer: str | None,
    output: Path,
) -> str:
    """Writes `FILES` into `output`, and returns the top of the page."""
    standings.write(output)
    ranks = standings.mean_ranks()
    top = [
        _place(ranks, newcomer, standings.events) if newcomer else "",
        _verdict(standings, control),
    ]
    top = [*filter(None, top), markdown(overall(standings)), _COLUMNS]
    _picture(standings, list(ranks), newcomer).savefig(output / "standings.png")
    parts = ["# The arena", _scale(events[0]), *top, "![The scores by event](standings.png)"]
    for event in events:
        parts += [f"## {plain(event.name)}", event.description, *_of_event(standings, event.name)]
    text = "\n\n".join([*parts, "## Method", _METHOD])
    (output / "report.md").write_text(f"{text}\n", encoding="utf-8")
    return "\n\n".join(top)


def overall(standings: Standings) -> list[dict[str, str]]:
    """Returns each scheme's mean ranks, and its mean score on each event's longer inputs."""
    as_trained, longer = (standings.mean_ranks([column]) for column in SCORES)
    return [
        {
            "Scheme": f"`{scheme}`",
            "Mean rank": _show(rank, 1),
            "As trained": f"{as_trained[scheme].mean:.1f}",
            "Longer": f"{longer[scheme].mean:.1f}",
        }
        | {
            f"{event}, longer": _score(standings, scheme, event, "longer").partition(" ±")[0]
            for event in standings.events
        }
        for scheme, rank in standings.mean_ranks().items()
    ]


def _scale(event: Event) -> str:
    model = event.config.model
    text = f"The models have {model.num_layers} layers of width {model.features}."
    if event.size == "small":
        text += " That is very small, and larger ones may rank the schemes otherwise."
    if event.overrides:
        changes = ", ".join(f"{name}={value}" for name, value in event.overrides.items())
        text += f" **Changed in all events:** {plain(changes)}."
    return text


def _place(ranks: dict[str, intervals.Estimate], name: str, events: Sequence[str]) -> str:
    gaps = [round(x.mean - ranks[name].mean, 6) for x in ranks.values()]
    verb = "shares" if gaps.count(0) > 1 else "takes"
    where = f", in only {len(events)} of the {len(MEASURES)} events" * (len(events) < len(MEASURES))
    return f"**`{name}` {verb} place {1 + sum(x < 0 for x in gaps)} of {len(ranks)}{where}.**"


def _verdict(standings: Standings, control: Standings) -> str:
    if not control.results:
        return ""
    found = {event: standings.agreement(control, CONTROL, event) for event in control.events}
    differing = [
        f"in {plain(event)} it scores {_both(control, event)}, against {_both(standings, event)}"
        for event in found
        if found[event] == "none"
    ]
    if not differing:
        text = f"The control, `{CONTROL}`, was trained again, and agrees with its stored scores"
        if loose := [plain(event) for event in found if found[event] == "the means"]:
            return (
                f"{text}, but in {', '.join(loose)} only on average. Another kind of processor can "
                "move single seeds, and so can a change to the code."
            )
        return f"{text}, seed by seed."
    return (
        f"**The control, `{CONTROL}`, no longer agrees with its stored scores:** as trained and on "
        f"longer inputs, {'; '.join(differing)}. Give --afresh to train every entrant here."
    )


def _both(standings: Standings, event: str) -> str:
    return " and ".join(_score(standings, CONTROL, event, column) for column in SCORES)


def _of_event(standings: Standings, event: str) -> list[str]:
    measure = MEASURES[event]

    def row(scheme: str) -> dict[str, str]:
        own = standings.of(scheme, event)
        first, sliding = own.results[0], _score(standings, scheme, event, "baseline")
        scored = [math.isfinite(x["valid_as_trained"] + x["valid_longer"]) for x in own.trials]
        if scored and not any(scored):
            return {"Scheme": f"`{scheme}`", "As trained": f"all {len(scored)} trials diverged"}
        return {
            "Scheme": f"`{scheme}`",
            "As trained": _score(standings, scheme, event, "as_trained"),
            "Longer": _score(standings, scheme, event, "longer"),
            "Longer, sliding": "" if measure.is_accuracy else sliding,
            "Time": "".join(f"{cost['time']:.2f}" for cost in own.costs),
            "MiB": "".join(f"{cost['mib']:.0f}" for cost in own.costs),
            "Rate": f"{first['rate']:g}" + "*" * bool(first["edge"]),
            "Chosen": f"`{first['spelled']}`"
            + f", at {first['rate_factor']:g} times the rate" * (first["rate_factor"] != 1),
        }

    def merit(scheme: str) -> float:
        return measure.merit(np.array(standings.scores(scheme, event, "longer"))).mean()

    baseline = (
        f"Always giving the commonest answer scores {100 * _baseline(standings, event):.1f}."
        if measure.is_accuracy
        else "The baseline reads the same long inputs through a sliding context, as long as "
        "that of training. Lower is better."
    )
    rows = map(row, sorted(standings.schemes, key=merit, reverse=True))
    return [f"The scores are {measure.unit}. {baseline}", markdown(list(rows))]


def _baseline(standings: Standings, event: str) -> float:
    """The trivial accuracy, which all schemes share, or the best of the sliding perplexities."""
    means = [intervals.mean(standings.scores(x, event, "baseline")).mean for x in standings.schemes]
    return min(filter(math.isfinite, means), default=math.nan)


def _score(standings: Standings, scheme: str, event: str, column: str) -> str:
    scores, is_accuracy = standings.scores(scheme, event, column), MEASURES[event].is_accuracy
    if lost := sum(not math.isfinite(x) for x in scores):
        return f"{lost} of {len(scores)} diverged"
    if is_accuracy:
        return _show(intervals.mean([100 * x for x in scores]), 0)
    return _show(estimate := intervals.mean(scores), 3 if estimate.mean < 10 else 2)


def _show(estimate: intervals.Estimate, digits: int) -> str:
    return f"{estimate.mean:.{digits}f} ± {estimate.margin:.{digits}f}"


def _picture(standings: Standings, order: Sequence[str], newcomer: str | None) -> Figure:
    """Shows every seed, since three say more than their interval."""
    figure, panels = drawing.panels(len(standings.events), (3.1, 0.5 + 0.21 * len(order)))
    styles = {"as_trained": ("as trained", "C0", -0.17), "longer": ("longer", "C3", 0.17)}
    for index, (event, axes) in enumerate(zip(standings.events, panels, strict=True)):
        measure = MEASURES[event]
        factor = 100 if measure.is_accuracy else 1
        for column, (label, colour, shift) in styles.items():
            scores = factor * np.array([standings.scores(x, event, column) for x in order])
            rows = np.arange(len(order)) + shift
            axes.hlines(rows, scores.min(1), scores.max(1), colour, linewidth=1)
            axes.plot(scores.ravel(), rows.repeat(scores.shape[1]), ".", color=colour, label=label)
        axes.axvline(factor * _baseline(standings, event), c="grey", ls="--", label="baseline")
        if newcomer:
            axes.axhspan(order.index(newcomer) - 0.5, order.index(newcomer) + 0.5, color="gold")
        axes.set(title=event, xlabel=measure.unit, ylim=(len(order) - 0.5, -0.5))
        axes.set_yticks(range(len(order)), order if index % 3 == 0 else [""] * len(order))
        if measure.is_accuracy:
            axes.set_xlim(-3, 103)
        else:
            axes.set_xscale("log")
            axes.invert_xaxis()  # Better is to the right in every panel.
            # Matplotlib's own labels run into each other on so short a logarithmic axis.
            ticks = [float(f"{x:.2g}") for x in np.geomspace(*axes.get_xlim(), 9)[1::2]]
            axes.set_xticks(ticks, [f"{x:g}" for x in ticks])
            axes.minorticks_off()
    drawing.legend(figure, *panels[0].get_legend_handles_labels())
    return figure
