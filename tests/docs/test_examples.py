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
SLOW = re.compile(r"\btrain\w*\(|optax|models\.(generate|beam_search)")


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


def pages():
    for path in PAGES:
        text = path.read_text(encoding="utf-8")
        code = "".join(block["code"] for block in FENCE.finditer(text) if block["tag"] == "python")
        marks = [pytest.mark.optimised] if OPTIMISED.search(code) else []
        marks += [pytest.mark.slow] if marks or SLOW.search(code) else []
        yield pytest.param(text, marks=marks, id=str(path.relative_to(ROOT)))


@pytest.mark.parametrize("page", list(pages()))
def test_the_examples_run(page, tmp_path):
    code = script(page)
    if "tpu_compiler" in code and not os.environ.get("RELPOS_LIBTPU"):
        pytest.skip("needs the TPU compiler: see docs/tpu_kernel.md")
    reduced.stand_ins(tmp_path)
    with hub.needed():
        run(code, tmp_path)


def test_blocks_share_a_namespace_and_a_failure_names_its_line(tmp_path):
    page = "```python\nx = 1\n```\n```sh\nls\n```\n- Item\n  ```python\n  assert x == 2\n  ```\n"
    with pytest.raises(AssertionError, match=r"(?s)line 9.*AssertionError"):
        run(script(page), tmp_path)


@pytest.mark.parametrize("tag", ["py", "Python", "python skip", "pycon", "", "text"])
def test_no_tag_excuses_an_example(tag):
    with pytest.raises(ValueError, match="line 1 would not run"):
        script(f"```{tag}\nimport jax\n```\n")
