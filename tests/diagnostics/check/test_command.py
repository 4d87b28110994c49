"""`relpos check` must pass what is right, and fail what is not."""

import dataclasses
import json
import runpy
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.core import backends
from relpos_jax.diagnostics.check import calls, findings, machine, resuming
from relpos_jax.errors import InputError, RunError
from relpos_jax.storage import bundled
from relpos_jax.training import loop


@pytest.fixture(autouse=True)
def restore_the_log_level(caplog):
    """The command quietens the trainer, and `caplog` undoes that after the test."""
    caplog.set_level("NOTSET", "relpos_jax.training")


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs the command. Returns what it exits with, its results and its report."""
    monkeypatch.setattr(machine, "_nvidia_cards", list)

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["check", f"--output={tmp_path}", *flags])
        error = None
        try:
            runpy.run_path(str(bundled.files("experiments")["check"]))["main"]()
        except RunError as raised:  # `cli.run` exits with status 1 on these.
            error = str(raised)
        results = json.loads((tmp_path / "results.json").read_text())
        return error, results, (tmp_path / "report.md").read_text()

    return run


@pytest.fixture
def add_backend(monkeypatch):
    """Adds a row to the table, and leaves one small call to be checked."""
    call = calls.Call("small", rp.Shaw(2), ("float32",), {"causal": True}, 6, 6)
    monkeypatch.setattr(calls, "calls", lambda: [call])

    def add(name, attend):
        row = dataclasses.replace(backends.BACKENDS["dense"], attend=attend)
        monkeypatch.setitem(backends.BACKENDS, name, row)
        monkeypatch.setattr(backends, "IMPLEMENTATIONS", (*backends.IMPLEMENTATIONS, name))

    return add


def dense(inputs):
    return backends.BACKENDS["dense"].attend(inputs)


def one_number_off(inputs):
    result = dense(inputs)
    return result._replace(out=result.out.at[1, 4, 0, 7].add(0.01))


def frozen_tables(inputs):
    return dense(inputs.replace(terms=jax.lax.stop_gradient(inputs.terms)))


def nan_in_a_gradient(inputs):
    return dense(inputs.replace(v=inputs.v + jax.numpy.sqrt(inputs.k - inputs.k)))


def crashes(inputs):
    raise RuntimeError("illegal address")


def refuses(inputs):
    raise InputError("Not today.")


def test_every_broken_back_end_fails_the_check_by_name(check, add_backend):
    faults = {
        one_number_off: "the output is off",
        frozen_tables: "the gradient of params/",
        nan_in_a_gradient: "the gradient of k is not finite",
        crashes: "RuntimeError: illegal address",
    }
    for attend in (*faults, refuses):
        add_backend(attend.__name__, attend)
    names = ",".join(attend.__name__ for attend in (*faults, refuses))
    error, results, report = check("--parts=backends", f"--implementations={names},dense")
    assert results["verdict"] == "failed" and len(results["failures"]) == len(faults)
    for attend, cause in faults.items():
        assert all(
            f"{attend.__name__} on 'small' in float32: {cause}" in x for x in (error, report)
        )
    assert report.count("FAILED") == len(faults) and "refuses took none of the calls" in report


def test_a_check_that_compared_nothing_fails(check, add_backend):
    add_backend("refuses", refuses)
    assert "Nothing was compared" in check("--parts=backends", "--implementations=refuses")[0]


@pytest.mark.slow
def test_every_row_of_the_table_is_checked_unasked(check, add_backend):
    add_backend("new", dense)
    error, results, report = check("--parts=backends")
    assert error is None and report.startswith("# Check: passed")
    assert [row["implementation"] for row in results["backends"]] == ["auto", *backends.BACKENDS]
    assert sum("errors" in row for row in results["backends"]) >= 6


@pytest.mark.slow
def test_the_process_exits_with_status_1_on_a_mismatch(tmp_path):
    script = (
        "from relpos_jax import cli\n"
        "from relpos_jax.core.backends import BACKENDS, Backend\n"
        "from relpos_jax.diagnostics.check import calls\n"
        "row, first = BACKENDS['dense'], calls.calls()[0]\n"
        "wrong = lambda inputs: row.attend(inputs.replace(k=inputs.k[:, ::-1]))\n"
        "BACKENDS['blockwise'] = Backend(wrong, row.supports)\n"
        "calls.calls = lambda: [calls.Call('small', first.scheme, ('float32',), {}, 6, 6)]\n"
        "cli.main()"
    )
    flags = ["check", "--parts=backends", "--implementations=blockwise", f"--output={tmp_path}"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True)
    assert done.returncode == 1 and "error: The check failed:\n  blockwise on" in done.stderr


@pytest.mark.slow
def test_a_resume_that_loses_the_optimisers_state_fails(check, monkeypatch):
    start = loop.Loop.__init__

    def forgetful(self, *args):
        start(self, *args)
        moments = jax.tree.map(lambda x: x * (x.ndim == 0), self.state.optimizer)
        self.state = self.state._replace(optimizer=moments)

    monkeypatch.setattr(loop.Loop, "__init__", forgetful)
    error, results, _ = check("--parts=training")
    assert len(results["failures"]) == 1 and "A resumed run's losses are off" in error


def test_a_run_that_does_not_learn_fails(monkeypatch):
    monkeypatch.setattr(resuming, "_losses", lambda *stops: list(np.linspace(6, 5.9, stops[-1])))
    assert resuming.check().failures == ["The loss went from 6.000 only to 5.900."]


def test_a_report_never_passes_before_its_end_or_after_a_crash(tmp_path):
    report = findings.Report(tmp_path, ["one", "two"])
    report.run("one", lambda: findings.Findings("Fine.", None))
    assert report.file.read_text().startswith("# Check: unfinished")
    report.run("two", lambda: 1 / 0)
    assert report.file.read_text().startswith("# Check: failed\n\n- The part two crashed. Zero")


@pytest.mark.parametrize(
    ("card", "extra"),
    [
        ("T4, 7.5, 580.65", "cuda"),
        ("V100, 7.0, 580.65", "cuda12"),
        ("A100, 8.0, 570.1.2", "cuda12"),
    ],
)
def test_a_gpu_that_jax_misses_fails_with_the_extra_to_install(tmp_path, monkeypatch, card, extra):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{card}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not machine.check().failures  # The tests name their platform.
    cpus = jax.devices("cpu")
    monkeypatch.setattr(machine, "jax", mock.Mock(devices=lambda: cpus))
    machine.jax.config.values = {"jax_platforms": None}
    assert f"extra [{extra}]" in machine.check().failures[0]
