import itertools
import math
import operator

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from relpos_jax.studies.arena import entrants, events, page
from relpos_jax.studies.arena.standings import Standings


def standings(event, **scores):
    """Each scheme has its seeds' scores, both as trained and on longer inputs."""
    fixed = {"spelled": "x", "rate": 0.01, "rate_factor": 1.0, "baseline": 0.25, "edge": ""}
    return Standings(
        [
            {"scheme": name, "event": event, "seed": seed, "as_trained": x, "longer": x, **fixed}
            for name, of_seeds in scores.items()
            for seed, x in enumerate(of_seeds)
        ]
    )


def test_the_mean_rank_is_over_events_and_its_interval_over_seeds():
    rng = np.random.default_rng(0)
    right, perplexity = rng.integers(0, 5, (4, 3)) / 4, 2.0 + rng.integers(0, 5, (4, 3))
    both = standings("recall", **dict(zip("abcd", right, strict=True)))
    both += standings("novels", **dict(zip("abcd", perplexity, strict=True)))
    expected = (stats.rankdata(-right, axis=0) + stats.rankdata(perplexity, axis=0)) / 2
    found = both.mean_ranks()
    assert list(found) == ["abcd"[i] for i in np.argsort(expected.mean(1), kind="stable")]
    for name, ranks in zip("abcd", expected, strict=True):
        assert found[name].mean == pytest.approx(ranks.mean())
        assert found[name].margin == pytest.approx(4.3027 * stats.sem(ranks), 1e-4)


@pytest.mark.parametrize(
    ("event", "scores"), [("recall", (1, 0.98, 0.955)), ("novels", (20, 20.09, 20.3))]
)
def test_near_scores_tie_and_a_diverged_run_is_last(event, scores):
    table = standings(event, **{name: [x] * 3 for name, x in zip("abc", scores, strict=True)})
    ranks = (table + standings(event, d=[math.nan] * 3)).mean_ranks()
    assert {name: x.mean for name, x in ranks.items()} == {"a": 1.5, "b": 1.5, "c": 3, "d": 4}


@pytest.mark.parametrize(
    ("again", "verdict"),
    [  # The stored mean's interval is ± 0.25, and that of a new mean ± 0.35.
        ([20.05, 20.05, 20.25], "seed by seed"),
        ([20.2, 20.1, 20], "in novels only on average"),
        ([20.42] * 3, "in novels only on average"),
        ([20.48] * 3, "no longer agrees"),
        ([20, 20.1, math.nan], "no longer agrees"),
    ],
)
def test_the_page_places_the_newcomer_and_judges_the_control(tmp_path, again, verdict):
    table = standings("novels", alibi=[20, 20.1, 20.2], mine=[19, 19, 19], lost=[9, 30, math.nan])
    control, event = standings("novels", alibi=again), events.Event("novels")
    top = page.write(table, control, [event], "mine", tmp_path)
    assert "`mine` takes place 1 of 3, in only 1 of the 6 events" in top and verdict in top
    text = (tmp_path / "report.md").read_text()
    assert "20.10 ± 0.25" in text and "1 of 3 diverged" in text and "very small" in text
    np.testing.assert_equal(vars(Standings.stored(tmp_path)), vars(table))


def test_the_labels_of_perplexities_stay_apart(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, path: figures.append(figure))
    table = standings("novels", a=[30, 30, 800], b=[30, 800, 30])
    table.results = [row | {"baseline": 30} for row in table.results]
    assert "`a` shares place 1 of 2" in page.write(
        table, Standings(), [events.Event("novels")], "a", tmp_path
    )
    figures[0].draw_without_rendering()
    labels = figures[0].axes[0].get_xticklabels(which="both")
    boxes = list({x.get_text(): x.get_window_extent() for x in labels if x.get_text()}.values())
    assert len(boxes) > 1 and all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_an_infinite_perplexity_ties_with_a_run_that_diverged():
    ranks = standings("novels", a=[math.inf] * 3, b=[math.nan] * 3, c=[9e9] * 3).mean_ranks()
    assert {name: x.mean for name, x in ranks.items()} == {"a": 2.5, "b": 2.5, "c": 1}


def test_rows_are_written_by_name_whatever_the_order_of_their_columns(tmp_path):
    table = standings("recall", a=[0.5, 0.75])
    table.results[1] = dict(reversed(table.results[1].items()))
    table.write(tmp_path)
    assert Standings.stored(tmp_path) == table


@pytest.mark.parametrize("name", events.MEASURES)
def test_the_stored_standings_are_whole_fair_and_of_today_s_events(name, request):
    event, stored = events.Event(name), Standings.stored().only([name])
    if not event.measure.is_accuracy:
        request.getfixturevalue("data_dir")
    assert {row["fingerprint"] for row in stored.results} == {event.fingerprint}
    assert stored.schemes == list(entrants.ENTRANTS)
    settings = operator.itemgetter("rate", "spelled", "rate_factor")
    for entrant in entrants.ENTRANTS.values():
        own = stored.of(entrant.name, name)
        assert [row["seed"] for row in own.results] == [0, 1, 2] and len(own.costs) == 1
        grid = entrant.grid(entrant.candidates({}, event.length), event.config[entrants.RATE])
        tried = {settings(x): x["valid_as_trained"] + x["valid_longer"] for x in own.trials}
        assert list(tried) == list(itertools.product(*grid.values())) and len(tried) == 8
        best = (np.nanmax if event.measure.is_accuracy else np.nanmin)(list(tried.values()))
        assert [tried[settings(x)] for x in own.results] == pytest.approx([best] * 3)
