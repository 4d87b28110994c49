"""lm-evaluation-harness, on tasks that are written here."""

import csv
import json
import sys

import jax
import numpy as np
import pytest
from etils import epath

from experiments import evaluate, export, report
from relpos_jax import config, pretrained, tasks
from relpos_jax.errors import InputError
from tests import finished
from tests.pretrained import hub
from tests.pretrained.test_saving import logits

pytestmark = pytest.mark.slow

ROWS = [
    {"text": "The sun rises in the", "choices": [" east", " bottom of a cup"], "label": 0},
    {"text": "One, two, three, ", "choices": ["blue", "four"], "label": 1},
    {"text": "", "choices": ["It is raining.", "Raining is it is."], "label": 0},
    {"text": "a b c d " * 12 + "\na b c", "choices": [" d", " x"], "label": 0},
]
KINDS = {
    "choose": dict(output_type="multiple_choice", doc_to_choice="choices", doc_to_target="label"),
    "last": dict(output_type="loglikelihood"),
    "read": dict(output_type="loglikelihood_rolling", doc_to_target="{{text}} the end"),
    "write": dict(
        output_type="generate_until",
        doc_to_text="{{text or 'Hello'}}",
        generation_kwargs=dict(until=[".", " a"], max_gen_toks=2),
    ),
}


@pytest.fixture
def files(tmp_path):
    """Each kind of task's file, which as JSON is YAML too."""
    pytest.importorskip("lm_eval")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = dict(data_files={"test": str(tmp_path / "rows.jsonl")}, cache_dir=str(tmp_path / "data"))
    shared = dict(dataset_path="json", dataset_kwargs=data, test_split="test", target_delimiter="")
    shared |= dict(doc_to_text="{{text}}", doc_to_target="{{choices[label]}}")
    for name, own in KINDS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(shared | own | {"task": name}))
    return {name: str(tmp_path / f"{name}.yaml") for name in KINDS}


def test_pythia_scores_as_through_the_harnesss_own_adapter(files):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from relpos_jax.pretrained.harness import HarnessModel

    name = "EleutherAI/pythia-70m"
    with hub.needed():
        adapter = HarnessModel(pretrained.load(name), max_length=16, batch_tokens=64)
    ours, theirs = (
        lm_eval.evaluate(
            model, TaskManager(include_defaults=False).load([*files.values()]), bootstrap_iters=0
        )
        for model in (adapter, HFLM(name, dtype="float32", device="cpu", max_length=16))
    )

    def leaves(log):
        answers = [[row["resps"] for row in log["samples"][task]] for task in KINDS]
        found = jax.tree.leaves([log["results"], answers])
        return [x for x in found if isinstance(x, str)], [
            x for x in found if not isinstance(x, str)
        ]

    (texts, numbers), (their_texts, their_numbers) = leaves(ours), leaves(theirs)
    assert texts == their_texts
    np.testing.assert_allclose(numbers, their_numbers, rtol=2e-3, atol=2e-3)
    assert "3 of 12 inputs lost their beginning to max_length=16." in adapter.caveats


def command(monkeypatch, module, *flags):
    monkeypatch.setattr(sys, "argv", ["relpos", *map(str, flags)])
    module.main()


def test_runs_are_scored_compared_and_exported(files, tmp_path, monkeypatch, capsys):
    (tmp_path / "text.txt").write_text("The sun rises in the east , a b c d x\n" * 400)
    for scheme in ("rope", "alibi"):
        settings = tasks.completed(config.load("text"))
        sizes = {"features": 16, "num_heads": 2, "num_layers": 1, "mlp_features": 16}
        changes = {"data.train": str(tmp_path / "text.txt"), "data.vocab_kind": "word"}
        changes |= {f"model.{name}": x for name, x in sizes.items()} | {"position.scheme": scheme}
        config.override(settings, changes)
        task = tasks.find(settings.task)(settings, epath.Path(tmp_path / "runs" / scheme))
        task.prepare()
        finished.store(task, jax.jit(task.init)(jax.random.key(0)))
    runs, scores = tmp_path / "runs", tmp_path / "scores.json"
    flags = "--workdir", runs, "--output", scores, "--tasks"
    with pytest.raises(InputError, match=r"cannot load .*rows\.jsonl"):
        command(monkeypatch, evaluate, *flags, tmp_path / "rows.jsonl")
    command(monkeypatch, evaluate, *flags, f"{files['choose']},{files['read']}")
    capsys.readouterr()
    command(monkeypatch, report, "--workdir", runs, "--scores", scores, "--output", tmp_path)
    printed = capsys.readouterr().out
    assert "choose/acc " in printed and "unknown to the vocabulary" in printed

    command(monkeypatch, export, "--model", runs / "alibi", "--output", tmp_path / "saved")
    model, loss = pretrained.load(tmp_path / "saved"), 0
    texts = [f"{row['text']} the end" for row in ROWS]
    for ids in model.tokenizer.encode(texts):
        given = np.resize([model.tokenizer.eos, *ids], (1, 64))
        loss -= jax.nn.log_softmax(logits(model, given))[
            0, np.arange(len(ids)), np.array(ids)
        ].sum()
    rows = {row["run"]: row for row in csv.DictReader((tmp_path / "results.csv").open())}
    bits = float(loss) / np.log(2) / len("".join(texts))
    assert float(rows["alibi"]["read/bits_per_byte"]) == pytest.approx(bits, rel=1e-5)
    assert float(rows["rope"]["read/bits_per_byte"]) != pytest.approx(bits, rel=1e-5)
