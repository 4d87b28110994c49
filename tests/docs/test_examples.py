"""Runs the Python examples of the README and the docs, each page as one script."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.docs import reduced
from tests.docs.pages import FENCE, PAGES, ROOT
from tests.pretrained import hub

# What earns a page these marks. CI runs the slow pages too.
OPTIMISED = re.compile(r"tpu_compiler|pretrained")
LIBTPU = re.compile(r"\btpu_mesh\b")
SLOW = re.compile(r"\btrain\w*\(|optax|check_scheme|models\.(generate|beam_search)")


def script(page):
    """The page's Python, on the lines that it has in the page, so that tracebacks point there."""
    lines = []
    for block in FENCE.finditer(page):
        start, tag = page.count("\n", 0, block.start("code")), block["tag"].strip()
        code = textwrap.dedent(block["code"])
        if tag == "python":
            lines += [""] * (start - len(lines)) + code.split("\n")[:-1]
        elif tag.lower().startswith("py") or re.match(r"(from \S+ )?import \w|>>> ", code):
            raise ValueError(f"The block on line {start} would not run; tag it ```python alone.")
    return "\n".join(lines)


def run(code, folder):
    # In a process of its own, since a page may register a scheme or load libtpu.
    (folder / "page.py").write_text(code, encoding="utf-8")
    options = {"cwd": folder, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "page.py"], stdin=subprocess.DEVNULL, **options)
    assert result.returncode == 0, result.stderr


def without_libtpu(page):
    """The page with blank lines in place of the blocks that need the TPU compiler."""
    return FENCE.sub(lambda x: "\n" * x[0].count("\n") if LIBTPU.search(x[0]) else x[0], page)


def case(page, name):
    code = "".join(block["code"] for block in FENCE.finditer(page) if block["tag"] == "python")
    marks = [pytest.mark.optimised] if OPTIMISED.search(code) else []
    marks += [pytest.mark.slow] if marks or SLOW.search(code) else []
    marks += [pytest.mark.libtpu] if LIBTPU.search(code) else []
    return pytest.param(page, marks=marks, id=name)


def pages():
    for path in PAGES:
        text, name = path.read_text(encoding="utf-8"), str(path.relative_to(ROOT))
        if script(text):
            yield case(text, name)
        rest = text if os.environ.get("RELPOS_LIBTPU") else without_libtpu(text)
        if rest != text and "```python" in rest:
            yield case(rest, f"{name}-without-libtpu")


@pytest.mark.parametrize("page", list(pages()))
def test_the_examples_run(page, tmp_path):
    code = script(page)
    reduced.stand_ins(tmp_path)
    with hub.needed():
        run(code, tmp_path)


def test_blocks_share_a_namespace_and_a_failure_names_its_line(tmp_path):
    page = "```python\nx = 1\n```\n```sh\nls\n```\n- Item\n  ```python\n  assert x == 2\n  ```\n"
    with pytest.raises(AssertionError, match=r"(?s)line 9.*AssertionError"):
        run(script(page), tmp_path)


def test_only_the_block_that_compiles_waits_for_libtpu():
    page = "```python\ntpu_mesh()\n```\n```python\nx = 1\n```\n"
    assert script(without_libtpu(page)) == "\n\n\n\nx = 1"


@pytest.mark.parametrize("tag", ["py", "Python", "python skip", "pycon", "", "text"])
def test_no_tag_excuses_an_example(tag):
    with pytest.raises(ValueError, match="line 1 would not run"):
        script(f"```{tag}\nimport jax\n```\n")
