"""The length report on run folders made up here, whose right numbers are known."""

import runpy
import sys

import pytest
from etils import epath

from experiments import report as command
from relpos_jax import config
from relpos_jax.errors import InputError
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import remote, versioned
from relpos_jax.studies import collection, drawing, figures, lengths, outcomes, ranks, report
from relpos_jax.sweeps.plan import Sweep, Variant
from tests.tables import unpadded
from tests.tasks.algorithmic import toy
from tests.training.stand_in import bucket  # noqa: F401

SCHEMES = ("shaw", "none", "t5", "alibi", "rope", "sinusoidal")
# Each seed's accuracies at unseen lengths. The last contest lacks a run, and must not count.
UNSEEN = [(0.9, 0.5, 0.5, 0.2, 0, 0), (0, 0.3, 0.6, 0, 0, 0), (1, 0, 0, 0, 0, None)]
SEEN = {("rope", 1): 0.949, ("t5", 0): 0.95}


def store(folder, seen, unseen, digest="same"):
    versioned.write(folder.record, {**toy.configure().to_dict()})
    by_length = {"2": seen, "3": seen, "10": unseen}
    results = {"seen_accuracy": seen, "unseen_accuracy": unseen, "accuracy_by_length": by_length}
    versioned.write(folder.results, {"test_sha256": digest, **results})


@pytest.fixture
def sweep(tmp_path):
    for seed, scores in enumerate(UNSEEN):
        for scheme, unseen in zip(SCHEMES, scores, strict=True):
            if unseen is not None:
                store(
                    Folder(tmp_path / f"runs/{scheme}{seed}"), SEEN.get((scheme, seed), 1), unseen
                )
    runs = {scheme: {str(seed): f"{scheme}{seed}" for seed in range(3)} for scheme in SCHEMES}
    return Sweep("mine", "", [Variant(s, "copy", None, {}, runs[s]) for s in SCHEMES], {})


def cells(rows):
    return [[cell for cell in row.values() if cell] for row in rows]


def test_ties_share_their_ranks_and_only_whole_contests_count(sweep, tmp_path):
    tables = ranks.tables(outcomes.groups(sweep, tmp_path))
    assert list(tables) == [
        "The paper's five schemes, ranked on copy",
        "All variants, ranked on copy",
    ]
    five, every = tables.values()
    assert list(every[0])[1:4] == ["mean rank", "MRR, all 2", "MRR, the 1 learnt"]
    # Ranks: 1, 2.5, 2.5, 4, 5.5, 5.5 and 4.5, 2, 1, 4.5, 4.5, 4.5.
    # Two values' margin is 12.706 times half their difference.
    assert cells(every) == [
        ["t5", "1.75 ± 9.53", "0.70 ± 3.81", "0.40", "0"],
        ["shaw", "2.75 ± 22.24", "0.61 ± 4.94", "1.00", "0"],
        ["none", "2.25 ± 3.18", "0.45 ± 0.64", "0.40", "0"],
        ["alibi", "4.25 ± 3.18", "0.24 ± 0.18", "0.25", "0"],
        ["rope", "5.00 ± 6.35", "0.20 ± 0.26", "0.18", "1"],
        ["sinusoidal", "5.00 ± 6.35", "0.20 ± 0.26", "0.18", "0"],
    ]
    # Ranks: 1.5, 1.5, 3, 4.5, 4.5 and 2, 1, 4, 4, 4.
    assert cells(five) == [
        ["t5", "1.25 ± 3.18", "0.83 ± 2.12", "0.67", "0.55", "0"],
        ["none", "1.75 ± 3.18", "0.58 ± 1.06", "0.67", "0.69", "0"],
        ["alibi", "3.50 ± 6.35", "0.29 ± 0.53", "0.33", "0.50", "0"],
        ["rope", "4.25 ± 3.18", "0.24 ± 0.18", "0.22", "0.33", "1"],
        ["sinusoidal", "4.25 ± 3.18", "0.24 ± 0.18", "0.22", "0.22", "0"],
    ]


def test_the_bundled_study_ranks_every_clip_with_intervals_over_seeds(tmp_path):
    variants = []

    def add(changes, name, group):
        runs = {str(seed): f"{group} {name} {seed}" for seed in range(3)}
        variants.append(Variant(name, group, None, changes, runs))
        for seed, run in runs.items():
            # Clip 4 is first and clip 2 second, but for the last seed on two of the problems.
            second = 1 if seed == "2" and group in ("copy", "scan") else 0.8
            unseen = {"shaw, clip 4": 0.9, "shaw, clip 2": second, "none": 0.5}.get(name, 0)
            store(Folder(tmp_path / "runs" / run), 1, unseen)

    def ranked():
        groups = outcomes.groups(Sweep("mine", "", variants, {}), tmp_path)
        assert len(set(map(drawing.colour, range(len(groups["copy"]))))) == 11
        return map(cells, ranks.tables(groups).values())

    runpy.run_path(str(config.find("sweeps/length_short")))["sweep"](add)
    five, every = ranked()
    assert five[0] == ["none", "1.00 ± 0.00", "1.00 ± 0.00", "0.69", "0"]
    # Clip 4's mean ranks are 1, 1 and 1.5. Their standard error is 1/6, and t is 4.303.
    assert every[:2] == [
        ["shaw, clip 4", "1.17 ± 0.72", "0.92 ± 0.36", "0"],
        ["shaw, clip 2", "1.83 ± 0.72", "0.58 ± 0.36", "0"],
    ]
    assert {"shaw, clip 16", "fire", "forgetting", "inkling"} < {row[0] for row in every}

    # The seeds' means are now over different problems. The paper's five are still complete.
    Folder(tmp_path / "runs/scan fire 2").results.unlink()
    again, every = ranked()
    assert (again, every[0]) == (five, ["shaw, clip 4", "1.09", "0.95", "0"])


def test_chosen_lengths_get_the_median_and_every_seed(sweep, tmp_path):
    assert lengths.tables(outcomes.groups(sweep, tmp_path)["copy"]) == {}
    record = {**config.load("addition").to_dict()}
    for seed, far in enumerate([0.97, 0.1, 1]):
        folder = Folder(tmp_path / f"runs/sum{seed}")
        by_length = {"10": 1, "20": 1, "1000": far}
        results = {"unseen_accuracy": far, "accuracy_by_length": by_length}
        results["extra_tests"] = {"nines": {"20": 0.9995, "1000": seed / 8}}
        versioned.write(folder.record, record)
        versioned.write(folder.results, {**results})
    variant = Variant("base", "", None, {}, {str(seed): f"sum{seed}" for seed in range(4)})
    tables = lengths.tables(outcomes.groups(Sweep("sums", "", [variant], {}), tmp_path)[""])
    assert {title.split()[3]: cells(rows) for title, rows in tables.items()} == {
        "coupled_addition": [["base", "0, 1, 2", "100 (100, 100, 100)", "97 (97, 10, 100)"]],
        "nines": [["base", "0, 1, 2", "99.95 (99.95, 99.95, 99.95)", "12.5 (0, 12.5, 25)"]],
    }


@pytest.mark.slow
def test_the_report_marks_seen_lengths_and_flags_runs(sweep, tmp_path, monkeypatch):
    [axes] = lengths.figure(outcomes.groups(sweep, tmp_path)).axes
    lines = {line.get_label(): line for line in axes.lines}
    assert list(lines["none"].get_xdata()) == [2, 3, 10]
    assert lines["none"].get_ydata() == pytest.approx([1, 1, 0.8 / 3])
    assert [name for name in SCHEMES if lines[name].get_linestyle() == "--"] == ["rope"]
    assert (axes.patches[0].get_x(), axes.patches[0].get_width()) == (0.5, 3)

    monkeypatch.setattr(figures, "tables", lambda arms: None)  # These runs have no parameters.
    report.write([sweep], tmp_path, tmp_path, None)
    text = unpadded((tmp_path / "report.md").read_text())
    assert "| seen_accuracy | flagged | unseen_accuracy |" in text
    assert "| rope | 3 of 3 | 0.9830 ± 0.0731 | **seed 1: 94.9%** | 0.0000 ± 0.0000 |" in unpadded(
        text
    )
    assert text.count("**seed") == 1
    assert "| t5 | 1.75 ± 9.53 | 0.70 ± 3.81 |" in text
    assert (tmp_path / "mine_accuracy_by_length.png").exists()

    store(Folder(tmp_path / "runs/t50"), 1, 1, "other")
    with pytest.raises(InputError, match="cannot be compared"):
        report.write([sweep], tmp_path, tmp_path, None)


@pytest.mark.slow
def test_a_bucket_gets_the_report_of_its_local_copy(sweep, tmp_path, bucket, monkeypatch):  # noqa: F811
    monkeypatch.setattr(figures, "tables", lambda arms: None)
    sweep.save(tmp_path)
    workdirs = [epath.Path(tmp_path), bucket / "sweep"]
    remote.copy(*workdirs)
    for workdir in workdirs:
        monkeypatch.setattr(sys, "argv", ["report", f"--workdir={workdir}"])
        command.main()
    for name in ("report.md", "results.csv", "mine_accuracy_by_length.png"):
        assert len({(workdir / name).read_bytes() for workdir in workdirs}) == 1
    with pytest.raises(InputError, match="is a URL that cannot be used"):
        collection.find(["s3://bucket/sweep"], None)
