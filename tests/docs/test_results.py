"""Holds the figures that the manual quotes to the files in results/."""

import re

import pytest

from docs.site import results
from tests.docs.pages import FENCE, ROOT

# A number with a decimal point or a percent sign, other than a version or a paper's number.
FIGURE = re.compile(r"(?<![\d.])(?<!arXiv )\d+(?:\.\d+(?!\d|\.\d)%?|%)")
# Any number that is no part of a name, such as T5 or pythia-70m.
NUMBER = re.compile(r"(?<![\w.,])(?<![a-zA-Z]-)\d+(?:[.,]\d+)*%?")
LINK = re.compile(r"\]\((\S+?)(?:#\S*)?\)")
NOT_MEASURED_HERE = {
    "translation": "41.02 2.6 3.5",
    "length": "0.1 80% 77%",
    "addition": "0.1",
    "pretrained": "0.1 0.9 11.41",
}
"""Published scores, and settings."""


def handwritten(page):
    page = results.TABLE.sub(lambda table: table["start"].partition("\n")[2], page)
    return set(FIGURE.findall(FENCE.sub("", results.PHRASE.sub("", page)))) - {"95%"}


@pytest.mark.parametrize("path", results.PAGES, ids=lambda path: path.stem)
def test_a_page_says_what_the_files_say_and_no_more(path):
    page = path.read_text()
    assert page == results.filled(page), "Run `make reference`."
    assert handwritten(page) == set(NOT_MEASURED_HERE.get(path.stem, "").split())


def test_a_wrong_figure_is_mended_and_a_stray_one_noticed(tmp_path):
    (tmp_path / "run.json").write_text('{"rows": [{"loss": 1.5}]}')
    page = (
        f"<!-- runs {tmp_path}/{{}} run rows.0.loss:.2f -->\n| Run | Loss |\n|---|---|\n"
        f"| `run` | 9.99 |\n\nIt is <!-- value {tmp_path}/run rows.0.loss .2f -->9.99<!-- end -->,"
        " not 3% or 2.25, on JAX 0.10.2."
    )
    assert results.filled(page) == page.replace("9.99", "1.50")
    assert handwritten(page) == {"3%", "2.25"}


def numbers(markdown):
    """Those that a reader sees."""
    return set(NUMBER.findall(re.sub(r"<!--.*?-->", "", LINK.sub("]", markdown))))


def unsupported(claim):
    linked = [ROOT / path for path in LINK.findall(claim) if path.endswith(".md")]
    return numbers(claim).difference(*(numbers(path.read_text()) for path in linked))


def test_each_result_in_the_readme_has_only_numbers_of_the_pages_that_it_links_to():
    section = (ROOT / "README.md").read_text().partition("## Results")[2].partition("\n## ")[0]
    claims = re.split(r"\n(?=- |\n)", section)
    assert any(map(numbers, claims))
    assert {claim: unsupported(claim) for claim in claims if unsupported(claim)} == {}


def test_a_number_of_another_page_is_noticed():
    claim = "pythia-70m reads [16,384 tokens](docs/results/{}.md#a-1), or 16,385."
    assert unsupported(claim.format("pretrained")) == {"16,385"}
    assert unsupported(claim.format("translation")) == {"16,384", "16,385"}


def test_every_picture_is_shown_by_a_page_or_a_report():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("results/**/*.md")]
    links = ((page, x) for page in pages for x in re.findall(r"\]\((\S+\.png)\)", page.read_text()))
    shown = {(page.parent / link).resolve() for page, link in links}
    assert {x.resolve() for x in ROOT.glob("results/**/*.png")} - shown == set()


def test_every_row_of_a_table_has_as_many_cells_as_its_header():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for table in re.findall(r"(?m)(?:^\|.*\n)+", FENCE.sub("", page.read_text())):
            widths = {len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}
            assert len(widths) == 1, f"{page.name}: {table}"
