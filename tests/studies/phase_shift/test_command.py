import json
import re
import runpy
import sys

import pytest

from relpos_jax.errors import InputError
from relpos_jax.storage import bundled
from relpos_jax.studies.phase_shift import figures, prompts
from tests.pretrained import hub, tiny
from tests.studies.test_attention import finish
from tests.tasks.language_model import toy

COMMAND = runpy.run_path(str(bundled.files("experiments")["phase_shift"]))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command in this process, and returns its JSON."""
    monkeypatch.chdir(tmp_path)
    tiny.write("tiny", "gpt2", n_positions=400)
    (tmp_path / "mine.txt").write_text("a b c\n\nd e f g\nb a zebra\n")

    def run(line, output="out/a.json"):
        monkeypatch.setattr(sys, "argv", ["phase_shift", "--output", output, *line.split()])
        COMMAND["main"]()
        assert (tmp_path / output).with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        return json.loads((tmp_path / output).read_text())

    return run


def test_a_users_pairs_give_json_tables_and_a_plot(run, tmp_path):
    pairs = [{"sentence_good": "a b", "sentence_bad": "b a", "linguistics_term": "a|$b^$"}]
    pairs += [{"sentence_good": "c d e", "sentence_bad": own} for own in ("c e", "c d e")]
    (tmp_path / "pairs").write_text("\n".join(map(json.dumps, pairs)))
    results = run("--model tiny --data pairs --shifts 0,100")
    assert [row["shift"] for row in results["rows"]] == [0, 100]
    table = (tmp_path / "out/a.md").read_text()
    assert f"{results['rows'][1]['perplexity']:.2f} (" in table and r"| a\|\$b^\$ " in table
    assert "count as wrong: up to 1 a shift" in table
    with pytest.raises(InputError, match="not measured on the same texts"):
        run("--model tiny --data pairs --limit 1 --compare out/a.json", "b.json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--task perplexity --data mine.txt --shifts 0,391", r"mine.txt, line 4.*up to 390"),
        ("--shifts 0,0", "none twice"),
        ("--shifts=-1", "at least 0"),
        ("--limit 0", "--limit is 0"),
        ("--shots 5", "--task blimp has no use for --shots"),
        ("--task copa --data mine.txt", "no use for --data"),
        ("--data mine.txt", "line 1: this is not JSON"),
        ("--task matrix --model .", "no finished classification run"),
        ("--output mine.txt/a.json", "cannot be written"),
    ],
)
def test_bad_flags_are_refused(run, line, message):
    with pytest.raises(InputError, match=message):
        run(f"--model tiny {line}")


def test_the_command_names_every_prompting_task():
    assert COMMAND["PROMPTED"] == tuple(prompts.TASKS)


@pytest.mark.parametrize("highest", [2e3, 2e6])
def test_perplexities_are_plotted_with_plain_numbers(highest):
    rows = [
        {"shift": shift, "perplexity": value, "perplexity_interval": None}
        for shift, value in [(0, 600), (100, highest)]
    ]
    figure = figures.curves({"a": rows}, {}, None)
    figure.draw_without_rendering()
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels(which="both")]
    assert 1000 in [float(label) for label in labels if label]


@pytest.mark.slow
def test_the_tasks_write_their_own_measures(run, tmp_path, data_dir):
    tiny.write("tiny", "gpt2", n_positions=1024)
    found = {
        task: run(f"--model tiny --task {task} --limit 1 --shifts 0,100", f"{task}.json")
        for task in ("blimp", "mrpc", "globality")
    }
    assert found["blimp"]["examples"] == 67
    assert {"matthews", "f1"} <= found["mrpc"]["rows"][1].keys()
    layer = found["globality"]["rows"][1]["layers"][1]
    line = rf"decoder layer 1 .*\| {layer['globality']:.4f} \([^|]*\|\n"
    assert re.search(line, (tmp_path / "globality.md").read_text())


@pytest.mark.slow
def test_a_relative_run_feels_only_the_shift_that_leaves_its_first_token(run, tmp_path):
    task = toy.make_task(tmp_path, **{"position.scheme": "alibi"})
    task.prepare()
    line = f"--model {finish(task).name} --task perplexity --data mine.txt --shifts 0,5000"
    results = run(f"{line} --all_tokens")
    still, moved = results["rows"]
    assert moved["sentence_perplexities"] == pytest.approx(still["sentence_perplexities"])
    assert (moved["best_shift_share"], results["tokens"], results["unknown_tokens"]) == (0.5, 10, 1)
    moved = run(f"{line} --compare out/a.json", "b.json")["rows"][1]
    assert moved["sentence_perplexities"] != pytest.approx(still["sentence_perplexities"])
    assert re.search(r"\| b .*\n\| a \(all_tokens=True\) ", (tmp_path / "b.md").read_text())


@pytest.mark.slow
@pytest.mark.optimised
def test_gpt2_has_the_values_that_transformers_gives(run, data_dir):
    with hub.needed():
        (row,) = run("--model openai-community/gpt2 --task blimp --shifts 100 --limit 5")["rows"]
    assert round(row["accuracy"], 4) == 0.6537
    assert row["perplexity"] == pytest.approx(2168.78, rel=5e-5)
