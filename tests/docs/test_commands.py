"""Runs the shell commands of the README and the docs, each page as one script.

They run as written, in a folder where each config, model and data set has a small stand-in.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from relpos_jax.data import text
from relpos_jax.data.sources import DATA_SETS
from tests.docs import reduced
from tests.docs.pages import FENCE, PAGES, ROOT
from tests.pretrained import tiny
from tests.tasks.translation import small_wmt
from tests.training import stand_in

# CI itself installs, makes and tests, so here those commands need only name things that exist.
PRELUDE = r"""
set -euxo pipefail
make() { command make --dry-run --directory "$ROOT" "$@"; }
pytest() (
    cd "$ROOT" && RELPOS_TEST_PLATFORM= command pytest --collect-only -q -p no:cacheprovider "$@"
)
pip() {
    if [[ ${!#} =~ ^\.\[(.+)\]$ ]]; then grep "^${BASH_REMATCH[1]} = " "$ROOT/pyproject.toml"
    elif [[ $* == *.venv-gpu* ]]; then [[ $* == *" $(python -m relpos_jax.gpu_compiler)" ]]
    else python -c 'import importlib.metadata as m; print(*m.requires("jax"), sep="\n")' |
        grep --line-regexp --fixed-strings "${!#}; extra == \"tpu\""; fi
}
coproc python -m tests.docs.warm
relpos() {
    case "$*" in
        benchmark*) set -- "$@" --suites attention --shapes 1x8x1x4 --schemes shaw \
            --rounds 1 --seconds 0 ;;
        arena*) set -- "$@" --events selective_copy --dry_run ;;
        check*) set -- "$@" --implementations dense ;;
        phase_shift*roberta*) set -- "$@" --shifts 100 ;;
    esac
    case "$*" in
        translate* | *--distributed*) command relpos "$@" ;;
        *--compile_for*) XLA_FLAGS= command relpos "$@" ;;
        *) echo "${*@Q}" >&"${COPROC[1]}" && read -r -u "${COPROC[0]}" && [[ $REPLY == done ]] ;;
    esac
}
"""
USERS_FILES = {
    "book.txt": "multi30k/train.en.gz",
    "sentences.txt": "multi30k/val.en.gz",
    **{f"{part}.conllu": f"ud_ewt/en_ewt-ud-{part}.conllu.gz" for part in ("train", "dev", "test")},
    **{
        f"corpus/{split}.{side}": f"multi30k/{name}.{side}.gz"
        for split, name in [("train", "train"), ("valid", "val"), ("test", "test_2016_flickr")]
        for side in ("en", "de")
    },
}
MODELS = {
    "gpt2": "gpt2",
    "distilbert/distilgpt2": "gpt2",
    "FacebookAI/roberta-base": "roberta",
    "EleutherAI/pythia-70m": "gpt_neox",
}
# A whole command, with the lines that continue it.
NEEDS_COMPILER = re.compile(r"(?m)^(?:.*\\\n)*.*--compile_for(?:.*\\\n)*.*\n")
# It reads no file and none reads its report, so it does the same on every page that has it.
CHECK = re.compile(r"(?m)^relpos check .*[^\\\n]\n")
EARLIER = {
    # The page's launch is a dry run, so this fills the bucket for its report.
    "tpu.md": "relpos sweep --config sweeps/clipping --workdir gs://BUCKET/multi30k --shard 0/2\n"
}


def commands(page):
    """Returns the page's blocks of commands."""
    found = []
    for block in FENCE.finditer(page):
        tag, code = block["tag"].strip(), textwrap.dedent(block["code"])
        if tag == "sh":
            found.append(code)
        elif re.match(r"(\$ )?(relpos|python|pytest|pip|make) ", code) or tag.endswith("sh"):
            raise ValueError(f"{code.splitlines()[0]!r} would not run; tag its block ```sh.")
    return found


def copy_start(source, target):
    """Copies the first lines of a data set's file, or its first sentences."""
    lines = text.read_lines(source)
    ends = [number + 1 for number, line in enumerate(lines) if not line]
    count = ends[20] if ".conllu" in source.name else 2 if "blimp" in source.parts else 40
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text("".join(f"{line}\n" for line in lines[:count]), encoding="utf-8")


@pytest.fixture(scope="module")
def template(data_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    reduced.stand_ins(folder)
    for name, family in MODELS.items():
        tiny.write(folder / name, family, n_positions=1024, max_position_embeddings=1026)
    for name in DATA_SETS:
        for file in [*(data_dir / name).glob("*.*"), *(data_dir / name).glob("tok/*")]:
            copy_start(file, folder / "data" / str(file.relative_to(data_dir)).removesuffix(".gz"))
    for name, source in USERS_FILES.items():
        copy_start(data_dir / source, folder / name)
    (folder / "shards").mkdir()
    for part in ("book", "sentences"):
        lines = text.read_lines(folder / f"{part}.txt")
        pq.write_table(pa.table({"text": lines}), folder / f"shards/{part}.parquet")
    example = FENCE.search((ROOT / "docs/own_scheme.md").read_text())["code"]
    (folder / "mine.py").write_text(example.partition("rp.testing")[0])
    (folder / "tests").symlink_to(ROOT / "tests")  # for the shell to expand patterns in
    shutil.copytree(ROOT / "docs", folder / "docs")
    (folder / ".venv/bin").mkdir(parents=True)
    (folder / ".venv/bin/activate").touch()
    # `relpos tpu` sends a clone, and must find nothing uncommitted in it.
    shutil.copytree(ROOT / "experiments", folder / "experiments")
    (folder / ".gitignore").write_text("*\n")
    author = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    setup = f"git init -q && git add -f sweeps experiments && git {author} commit -q -m Test"
    subprocess.run(setup, shell=True, check=True, cwd=folder)
    return folder


def run(script, folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    stand_in.empty_bucket()
    script = script.replace("gs://BUCKET", f"gs://{stand_in.BUCKET}")
    script = re.sub(r"(?<=--distributed )\w\S*", f"127.0.0.1:{port}", script)
    script = script.replace("--jobs 2", f"--jobs {min(2, len(os.sched_getaffinity(0)))}")
    script = re.sub(r"(?<=--process )\S+", "0/1", script)
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment.update(
        ROOT=str(ROOT),
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        RELPOS_DATA_DIR=str(folder / "data"),
        XDG_CACHE_HOME=str(folder / "cache"),
        HF_HUB_OFFLINE="1",
        # A data set that lacks a stand-in must fail here, and not be downloaded.
        https_proxy=f"http://127.0.0.1:{port}",
        no_proxy="127.0.0.1,localhost",
        JAX_NUM_CPU_DEVICES="1",
        # `--distributed` finds an Open MPI job of one process, and so asks no cloud.
        OMPI_MCA_orte_hnp_uri="0.0;tcp://127.0.0.1:0",
        OMPI_COMM_WORLD_SIZE="1",
        OMPI_COMM_WORLD_RANK="0",
        OMPI_COMM_WORLD_LOCAL_RANK="0",
        JAX_COORDINATOR_PORT=str(port),
        JAX_COORDINATOR_BIND_ADDRESS=f"127.0.0.1:{port}",
    )
    options = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "text": True}
    done = subprocess.run(["bash", "-c", PRELUDE + script], capture_output=True, **options)
    assert done.returncode == 0, done.stderr


def pages():
    checks = set()
    for page in PAGES:
        blocks = commands(page.read_text(encoding="utf-8"))
        if compiling := "".join(filter(NEEDS_COMPILER.search, blocks)):
            needs = "gpu_compiler" if ".venv-gpu" in compiling else "libtpu"
            marks = getattr(pytest.mark, needs)
            yield pytest.param(compiling, marks=marks, id=f"{page.name}-{needs}")
        script = NEEDS_COMPILER.sub("", "".join(blocks))
        script = CHECK.sub(lambda line: "" if line[0] in checks else line[0], script)
        checks.update(CHECK.findall(script))
        if script:
            yield pytest.param(EARLIER.get(page.name, "") + script, id=str(page.relative_to(ROOT)))


@pytest.mark.slow
@pytest.mark.parametrize("script", list(pages()))
def test_the_commands_run(script, template, tmp_path):
    folder = shutil.copytree(template, tmp_path / "clone", symlinks=True)
    for name, variable in {
        ".venv-tpu": "RELPOS_LIBTPU",
        ".venv-gpu": "RELPOS_GPU_COMPILER",
    }.items():
        if variable in os.environ:
            (folder / name).symlink_to(os.environ[variable])
    if "wmt" in script:
        sides = (text.read_lines(folder / f"corpus/train.{side}") for side in ("en", "de"))
        pairs = list(zip(*sides, strict=True))
        small_wmt.build(folder / "cache/relpos_jax", "de", pairs[8:], pairs[:4], pairs[4:8])
    run(script, folder)


@pytest.mark.parametrize(
    "line",
    ["relpos report --folder x", "make tset", "pip install '.[tup]'", "pip install libtpu==0.0.1"],
)
def test_a_wrong_command_fails_its_page(line, tmp_path):
    with pytest.raises(AssertionError):
        run(f"{line}\ntrue\n", tmp_path)


def test_only_the_command_that_compiles_waits_for_libtpu():
    script = "a\nrelpos train \\\n  --compile_for x \\\n  --config y\nb \\\n c\n"
    assert NEEDS_COMPILER.sub("", script) == "a\nb \\\n c\n"


@pytest.mark.parametrize("tag", ["bash", "console", "", "text"])
def test_no_tag_excuses_a_command(tag):
    with pytest.raises(ValueError, match="would not run"):
        commands(f"```{tag}\nrelpos train\n```\n")
