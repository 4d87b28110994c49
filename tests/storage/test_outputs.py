import contextlib
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest

from relpos_jax.errors import InputError, RunError
from relpos_jax.storage import outputs, versioned
from relpos_jax.sweeps.plan import Sweep, Variant
from tests.training import stand_in, toy
from tests.training.with_files import command


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def write(output, text, then=lambda draft: None):
    with outputs.replacing_json(output, [".md"]) as draft:
        draft.with_suffix(".md").write_text(text)
        then(draft)
        versioned.write(draft, {"text": text})


@contextlib.contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", ["a", ".hidden"])
def test_an_output_replaces_an_earlier_one_and_leaves_nothing_else(name):
    write(f"new/{name}.json", "old")
    write(f"new/{name}.json", "new")
    assert sorted(os.listdir("new")) == [f"{name}.json", f"{name}.md"]
    assert versioned.read(f"new/{name}.json")["text"] == Path(f"new/{name}.md").read_text() == "new"


def test_a_signal_or_a_failed_write_leaves_the_old_output_whole():
    write("a.json", "old")
    before = everything()
    with pytest.raises(KeyboardInterrupt):
        write("a.json", "new", lambda draft: signal.raise_signal(signal.SIGINT))
    with pytest.raises(RunError, match=r"Cannot write a\.json.*too large"), files_up_to(10):
        write("a.json", "new")
    assert everything() == before


def test_a_signal_between_two_replacements_waits_for_the_last(monkeypatch):
    write("a.json", "old")
    move = shutil.move

    def move_and_signal(source, target):
        move(source, target)
        if target.suffix == ".md":
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(shutil, "move", move_and_signal)
    with pytest.raises(KeyboardInterrupt):
        write("a.json", "new")
    assert versioned.read("a.json")["text"] == Path("a.md").read_text() == "new"


def test_numbers_outlive_a_crash_but_are_no_part_of_the_next_output():
    with pytest.raises(ZeroDivisionError), outputs.replacing("out", ["a.json"]) as drafts:
        versioned.write(drafts / "a.json", {"loss": 1})
        (drafts / "cut.png").touch()
        raise ZeroDivisionError
    assert versioned.read(drafts / "a.json")["loss"] == 1 and not Path("out/a.json").exists()
    write("out/a.json", "new")
    assert sorted(os.listdir("out")) == ["a.json", "a.md"]


def test_a_second_command_with_the_same_output_is_refused():
    def second(draft):
        with pytest.raises(InputError, match=r"Another command is writing a\.json"):
            write("a.json", "second")

    write("a.json", "first", second)
    assert Path("a.md").read_text() == "first"


def test_an_output_in_a_bucket_is_replaced_only_by_a_whole_one(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bucket = stand_in.empty_bucket()
    write(bucket / "out/a.json", "old")
    with pytest.raises(ZeroDivisionError):
        write(bucket / "out/a.json", "new", lambda draft: 1 / 0)
    assert sorted(stand_in.objects) == ["out/a.json", "out/a.md"]
    assert (bucket / "out/a.md").read_text() == "old"
    versioned.write(bucket / "run/config.json", {"task": "translation"})
    stand_in.put("run/.lock", b"")
    with pytest.raises(InputError, match="is a run's folder"):
        write(bucket / "run/a.json", "new")


@pytest.fixture
def run():
    """The run `w/runs/a` of a sweep, a link to it, and some files of the user's."""
    config = toy.configure({"data.corpus": "first.outputs/test.txt"})
    versioned.write("w/runs/a/config.json", {**config.to_dict(), "history": []})
    versioned.write("w/runs/a/results.json", {"test_loss": 1.0})
    Sweep("mine", "", [Variant("a", "", None, {}, {"0": "a"})], {}).save("w")
    Path("link").symlink_to("w/runs/a")
    Path("other.json").write_text('[{"en": "yes", "de": "ja"}]')
    Path("book.md").write_text("A book.")
    Path("book.txt").symlink_to("book.md")


IN_A_RUN, AN_INPUT, FOREIGN = "is a run's folder", "overwrite the input", "not an earlier output"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate --workdir=link --config.data.corpus=other --output=other.json", FOREIGN),
        ("evaluate --workdir=link --config.data.corpus=a.outputs/x --output=a.json", AN_INPUT),
        ("evaluate --workdir=w --output=first.json", AN_INPUT),
        ("evaluate --workdir=w --output=w/sweeps/new.json", "records of sweeps"),
        ("evaluate --workdir=w --output=link/new/a.json", IN_A_RUN),
        ("evaluate --workdir=w --output=a.txt", r"ends in \.json"),
        ("phase_shift --model=link --output=link/results.json", IN_A_RUN),
        ("phase_shift --model=. --data=other.json --output=other.json", AN_INPUT),
        ("phase_shift --model=. --output=book.md/a.json", "cannot be written"),
        ("context --model=. --output=other.json", FOREIGN),
        ("context --model=. --text=book.txt --output=book.json", AN_INPUT),
        ("long_sums --workdir=link --digits=5 --output=w/runs/a/results.json", IN_A_RUN),
        ("report --workdir=w --output=link", IN_A_RUN),
        ("attention link --output=link/attention", IN_A_RUN),
        ("benchmark --output=link", IN_A_RUN),
        ("check --output=link", IN_A_RUN),
        ("prepare_wmt --language=de --data_dir=link/data", IN_A_RUN),
    ],
)
def test_no_command_writes_over_an_input_or_into_a_run(run, line, message):
    before = everything()
    with pytest.raises(InputError, match=message):
        command(*line.split())
    assert everything() == before


def test_a_copy_of_a_runs_config_is_spared_but_does_not_make_its_folder_a_run(run):
    shutil.copy("link/config.json", ".")
    write("a.json", "new")
    assert Path("a.md").read_text() == "new"
    with pytest.raises(InputError, match=FOREIGN):
        write("config.json", "new")


def test_one_runs_report_goes_beside_it_and_survives_a_failed_renewal(run):
    command("report", "--workdir=link", "--metric=test_loss")
    assert sorted(os.listdir("link")) == ["config.json", "results.json"]
    assert "1.0000" in Path("w/runs/a.report/report.md").read_text()
    before = everything()
    with pytest.raises(RunError, match="too large"), files_up_to(4000):
        command("report", "--workdir=link", "--metric=test_loss")
    assert everything() == before
