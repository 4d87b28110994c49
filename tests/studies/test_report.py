"""Reports on run folders made up here, whose right numbers are known."""

import csv
import json

import jax
import pytest

from relpos_jax import config, tasks
from relpos_jax.data.vocabulary import Vocabulary
from relpos_jax.errors import InputError
from relpos_jax.runs.folder import Folder
from relpos_jax.storage import trees, versioned
from relpos_jax.studies import figures, outcomes, report
from relpos_jax.sweeps.plan import Sweep, Variant
from tests.conformance import random_like
from tests.sweeps.stand_in import keep_only_the_scores
from tests.tables import unpadded

REFERENCES = [" ".join("abcdefgh"[: 4 + i % 5]) for i in range(20)]
SMALL = {"model.features": 8, "model.num_heads": 2, "model.num_layers": 2, "model.mlp_features": 8}


def store(path, scheme, bleu, hypotheses, **others):
    folder, settings = Folder(path), config.load("quickstart", {**SMALL, "position.scheme": scheme})
    versioned.write(folder.record, {**settings.to_dict()})
    # The last row is still being written.
    folder.metrics.write_text('{"step": 1, "loss": 3}\n{"step": 2, "loss": 2}\n{"step": 3, "lo')
    if bleu is None:
        return
    (folder.path / "vocabulary.model").write_bytes(Vocabulary.train(REFERENCES, 12, "word").model)
    shapes = jax.eval_shape(
        tasks.find("translation")(settings, folder.path).init, jax.random.key(0)
    )
    writer = trees.Writer()
    writer.start(folder.params, random_like(shapes), {})
    writer.wait()
    texts = {"sources": REFERENCES, "references": REFERENCES, "hypotheses": hypotheses}
    for kind, lines in texts.items():
        (folder.path / f"test.{kind}.txt").write_text("\n".join(lines) + "\n")
    results = {"bleu": bleu, "signature": "nrefs:1|tok:13a", "parameters": 1234, **others}
    versioned.write(folder.results, {**results})


@pytest.mark.slow
def test_a_report_on_translation(tmp_path):
    worse = [line.replace("b", "x") for line in REFERENCES]
    scores = {"none": [11, 12, 13], "shaw": [14, 15, 16], "t5": [12.5, None, None]}
    variants = []
    for scheme, own in scores.items():
        runs = {str(seed): f"{scheme}{seed}" for seed in range(3)}
        variants.append(Variant(f"${scheme}", "", 25.8 if scheme == "shaw" else None, {}, runs))
        for name, bleu in zip(runs.values(), own, strict=True):
            store(tmp_path / "runs" / name, scheme, bleu, REFERENCES if scheme == "shaw" else worse)
    sweeps = [Sweep("mine", "A question.", variants, {"data.target": "fr"})]

    report.write(sweeps, tmp_path, tmp_path, None)
    text = (tmp_path / "report.md").read_text()
    assert r"| \$none | 3 of 3 | 12.00 ± 2.48 |  |  |  |  |  | 1,234 |" in unpadded(text)
    assert "| +3.00 ± 2.27 | 0.043 | higher | 0.001, 0.001, 0.001 | 25.8 |" in unpadded(text)
    assert "| 1 of 3 | 12.50 | +0.50 |  | too few seeds | 1.000 |" in unpadded(text)
    assert "in all runs:** data.target=fr" in text
    assert text.count(".png)") == len(list(tmp_path.glob("*.png"))) == 4
    with (tmp_path / "results.csv").open() as file:
        rows = [(r["position.scheme"], r["bleu"]) for r in csv.DictReader(file)]
    assert rows == [(s, "" if x is None else json.dumps(x)) for s in scores for x in scores[s]]

    with pytest.raises(InputError, match="numbers: bleu, format_version, parameters"):
        report.write(sweeps, tmp_path, tmp_path, "blue")
    (tmp_path / "runs/t50/test.references.txt").write_text("\n".join(worse) + "\n")
    with pytest.raises(InputError, match="cannot be compared"):
        report.write(sweeps, tmp_path, tmp_path, None)


@pytest.fixture
def one_run(tmp_path):
    others = {"chrf": 2, "chrf_signature": "nc:6", "compound_split_bleu": 3, "valid_bleu": 4}
    store(tmp_path / "runs/only", "shaw", 1, REFERENCES, **others)
    return Sweep("mine", "", [Variant("mine", "", None, {}, {"0": "only"})], {})


def test_a_table_is_labelled_with_its_own_metrics_signature(one_run, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_figures", lambda *_: {})
    labels = ["tok:13a", "nc:6", "not comparable with sacreBLEU"]
    expected = {"valid_bleu": labels[:1], "chrf": labels[1:2], "compound_split_bleu": labels[2:]}
    for metric, own in {**expected, "parameters": []}.items():
        report.write([one_run], tmp_path, tmp_path, metric)
        text = (tmp_path / "report.md").read_text()
        assert [label for label in labels if label in text] == own


def test_a_tasks_doubt_about_its_score_stands_beside_the_table(one_run, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_figures", lambda *_: {})
    results = Folder(tmp_path / "runs/only").results
    versioned.write(results, versioned.read(results) | {"notes": ["BLEU means little here."]})
    assert "All runs: BLEU means little here." in report.write([one_run], tmp_path, tmp_path, None)


def two_variants(folder, texts, references):
    """Returns a sweep of one seed, with `texts` as its variants' translations."""
    for name, lines in texts.items():
        store(folder / "runs" / name, "none", 1, lines, compound_split_bleu=2)
        (folder / "runs" / name / "test.references.txt").write_text("\n".join(references) + "\n")
    return [Sweep("mine", "", [Variant(name, "", None, {}, {"0": name}) for name in texts], {})]


def test_the_bootstrap_of_compound_split_bleu_sees_inside_compounds(tmp_path, monkeypatch):
    pytest.importorskip("sacremoses")
    monkeypatch.setattr(report, "_figures", lambda *_: {})
    # As whole words both are wrong, but the second has half of the compound.
    texts = {name: [f"{line} {name}" for line in REFERENCES] for name in ("x-y", "Nord-y")}
    sweeps = two_variants(tmp_path, texts, [f"{line} Nord-Ost" for line in REFERENCES])
    for metric, p in {"compound_split_bleu": "0.001", "bleu": "1.000"}.items():
        assert f"| too few seeds | {p} |" in unpadded(
            report.write(sweeps, tmp_path, tmp_path, metric)
        )


def test_translation_is_reported_from_its_scores_alone(tmp_path, caplog):
    sweeps = two_variants(tmp_path, {"a": REFERENCES, "b": REFERENCES}, REFERENCES)
    for name in "ab":
        keep_only_the_scores(tmp_path / "runs" / name)
        assert "| +0.0000 | too few seeds | 1,234 |" in unpadded(
            report.write(sweeps, tmp_path, tmp_path, None)
        )
        assert "translations are gone" in (tmp_path / "report.md").read_text()
    assert not caplog.text


def test_runs_of_different_code_are_not_compared_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(report, "_figures", lambda *_: {})
    sweeps = two_variants(tmp_path, {"a": REFERENCES, "b": REFERENCES}, REFERENCES)
    versions = {"relpos-jax": "1.2", "jax": "3.4"}

    def reported(name, **fields):
        record = Folder(tmp_path / "runs" / name).record
        versioned.write(
            record, versioned.read(record) | {"versions": versions, "commit": "abc"} | fields
        )
        report.write(sweeps, tmp_path, tmp_path, None)
        return (tmp_path / "report.md").read_text()

    reported("a")
    assert "Trained with relpos_jax abc on JAX 3.4." in reported("b") and not caplog.text
    text = reported("b", history=[{"changes": {}, "versions": versions, "commit": None}])
    both = "relpos_jax abc on JAX 3.4; relpos_jax 1.2 on JAX 3.4"
    assert "with different code:**" in text and "different code" in caplog.text
    with (tmp_path / "results.csv").open() as file:
        assert [row["code"] for row in csv.DictReader(file)] == [both.split(";")[0], both]


def test_a_scheme_that_is_unknown_here_costs_only_its_picture(one_run, tmp_path, caplog):
    record = tmp_path / "runs/only/config.json"
    record.write_text(record.read_text().replace('"scheme": "shaw"', '"scheme": "theirs"'))
    assert figures.tables(outcomes.groups(one_run, tmp_path)[""]) is None
    assert "tables of 'mine' are not drawn" in caplog.text and "'theirs'" in caplog.text
