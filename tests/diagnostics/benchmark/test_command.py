import json
import pickle
import subprocess
import sys

import pytest

from relpos_jax.diagnostics.benchmark import cases, report
from relpos_jax.diagnostics.benchmark.race import Rules
from tests.tables import unpadded

TINY = {
    "model.features": 8,
    "model.num_heads": 2,
    "model.num_layers": 1,
    "model.mlp_features": 8,
    "data.vocab_size": 30,
    "data.batch_tokens": 80,
}


def benchmark(folder, *flags):
    command = [sys.executable, "-m", "experiments.benchmark", f"--output={folder}", *flags]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_the_command_writes_its_table_and_plot(tmp_path):
    pytest.importorskip("transformers")
    result = benchmark(
        tmp_path,
        "--suites=attention,step_multi30k",
        *("--shapes=2x12x2x4", "--schemes=shaw", "--rounds=1", "--seconds=0"),
        *(f"--config.{name}={value}" for name, value in TINY.items()),
    )
    assert result.returncode == 0, result.stderr
    found = json.loads((tmp_path / "results.json").read_text())["cases"]
    attention, step = ({row["name"]: row for row in case["rows"]} for case in found)
    assert len(attention) == 7 and attention["PyTorch, no positions"]["ratio"] == 1
    assert list(step) == ["sinusoidal", "shaw"] and step["shaw"]["tokens_per_second"] > 0
    written = unpadded((tmp_path / "report.md").read_text())
    assert all(f"| {name} |" in written for name in (*attention, *step))
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_other_suites_fill_their_tables():
    pytest.importorskip("torch")
    every = cases.cases([(2, 12, 2, 4)], ["shaw"], [], "float32", TINY, Rules(1, 0, 2**30), "")
    # The command sends each to a process of its own, which would import everything again.
    by_suite = {case.suite: pickle.loads(pickle.dumps(case)) for case in every}
    memory, trainer, decoding = (by_suite[x].measure() for x in ("memory", "trainer", "decoding"))
    assert 0 < memory[0]["temporary_bytes"] < memory[1]["temporary_bytes"]
    assert [row.get("share_of_peak", 0) > 0 for row in trainer] == [True, True, False]
    assert [row["tokens_per_second"] > 0 for row in (*trainer[:2], *decoding)] == [True] * 6
    for rows in (memory, trainer, decoding):
        table = unpadded(report.table({"title": "", "rows": rows}))
        assert all(f"| {row['name']} |" in table for row in rows)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--shapes=4x512", "'4x512' is not BATCHxLENGTHxHEADSxWIDTH"),
        ("--suites=atention", "atention"),
        pytest.param("--config.position.scheme=t5", "sets position.scheme", marks=pytest.mark.slow),
        pytest.param("--schemes=shaw,graph", "needs edges", marks=pytest.mark.slow),
    ],
)
def test_a_bad_flag_is_named_before_anything_runs(tmp_path, flag, message):
    result = benchmark(tmp_path / "out", flag)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()
