import json
import subprocess
import sys

import pytest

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
def test_the_suites_write_their_table_and_plot(tmp_path):
    pytest.importorskip("transformers")
    result = benchmark(
        tmp_path,
        "--suites=attention,memory,step_multi30k,trainer,decoding",
        *("--shapes=2x12x2x4", "--schemes=shaw", "--rounds=1", "--seconds=0"),
        *(f"--config.{name}={value}" for name, value in TINY.items()),
    )
    assert result.returncode == 0, result.stderr
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    rows = {case["suite"]: {row["name"]: row for row in case["rows"]} for case in cases}
    assert len(rows["attention"]) == 6
    assert rows["attention"]["Flax, no positions"]["ratio"] == 1
    short, long = (row["temporary_bytes"] for row in rows["memory"].values())
    assert 0 < short < long
    assert list(rows["step_multi30k"]) == ["sinusoidal", "shaw"]
    assert [row.get("share_of_peak", 0) > 0 for row in rows["trainer"].values()] == [1, 1, 0]
    assert [row["tokens_per_second"] > 0 for row in rows["decoding"].values()] == [True] * 4
    report = (tmp_path / "report.md").read_text()
    assert all(f"| {name} |" in unpadded(report) for suite in rows.values() for name in suite)
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")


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
