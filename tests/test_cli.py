import platform
import re
import subprocess
import sys

import pytest

from relpos_jax import cli
from relpos_jax.storage import bundled
from tests.training import stand_in


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)


def parse(monkeypatch, line):
    monkeypatch.setattr(sys, "argv", ["command", *line.split()])
    parser = cli.parser("")
    parser.add_argument("--config")
    return cli.parse_with_overrides(parser)


def test_overrides_come_with_or_without_an_equals_sign(monkeypatch):
    args, overrides = parse(monkeypatch, "--config.a.b -1 --config f --config.c=x=y --config.d=")
    assert (args.config, overrides) == ("f", {"a.b": "-1", "c": "x=y", "d": ""})


@pytest.mark.parametrize("line", ["--config.a", "--config.a --config f"])
def test_an_override_needs_a_value(monkeypatch, capsys, line):
    with pytest.raises(SystemExit):
        parse(monkeypatch, line)
    assert "--config.a needs a value" in capsys.readouterr().err


def test_relpos_lists_the_commands(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["relpos", "--help"])
    with pytest.raises(SystemExit):
        cli.main()
    assert "train Trains a model" in " ".join(capsys.readouterr().out.split())


EVERY_HELP = """
import contextlib, sys
from relpos_jax import cli

for name in sys.argv[1:]:
    sys.argv = ["relpos", name, "--help"]
    with contextlib.suppress(SystemExit):
        cli.main()
    assert "jax" not in sys.modules, name
"""


def test_help_does_not_import_jax():
    names = list(bundled.files("experiments"))
    assert re.findall(r"usage: relpos (\w+)", python("-c", EVERY_HELP, *names).stdout) == names


PAGE_FAULTS = """
import resource
from relpos_jax import cli

def count():
    bytearray(2**26)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(2**26)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

count()
cli.run(count)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_commands_reuse_freed_memory_but_importing_changes_nothing(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    imported, running = map(int, python("-c", PAGE_FAULTS).stdout.split())
    assert running < 10 < imported


def test_a_command_prints_any_text_in_any_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    code = "from relpos_jax import cli; cli.run(lambda: print('caf' + chr(0xE9)))"
    assert python("-c", code).stdout == "caf\\xe9\n"


def test_commands_keep_compiled_programs_in_the_users_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    main = "lambda: __import__('jax').jit(abs)(-1.0)"
    python("-c", f"from relpos_jax import cli; cli.run({main})")
    assert list(tmp_path.glob("relpos_jax/xla/jit_abs*"))


@pytest.mark.parametrize(
    ("statement", "ending"),
    [
        (f"Path('gs://{stand_in.BUCKET}/file').unlink()", "this machine's access, then run"),
        (f"Path('gs://{stand_in.BUCKET}/file').read_text()", "this machine's access, then run"),
        ("print('text')", "Make room on the disk, then run"),
        ("Path('/no/such').read_text()", None),
    ],
    ids=["bad request", "forbidden", "full disk", "bug"],
)
def test_failing_storage_gives_a_remedy_and_only_a_bug_a_traceback(monkeypatch, statement, ending):
    stand_in.empty_bucket()
    stand_in.put("file", b"text")
    monkeypatch.setattr(stand_in, "refuses", lambda action, name: True)
    code = f"from etils.epath import Path; from relpos_jax import cli; cli.run(lambda: {statement})"
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-c", code], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 1 and (ending or "FileNotFoundError") in done.stderr
    assert done.stderr.startswith("error:" if ending else "Traceback")
    assert not ending or done.stderr.endswith("again.\n")


def test_translate_refuses_to_append_to_its_input(tmp_path):
    (file := tmp_path / "lines").write_text("a line\n")
    line = [sys.executable, "-m", "experiments.translate", f"--workdir={tmp_path}"]
    with file.open() as source, file.open("a") as target:
        done = subprocess.run(line, stdin=source, stdout=target, stderr=subprocess.PIPE, text=True)
    assert "the input and the output are one file" in done.stderr
