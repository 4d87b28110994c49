"""Holds the figures that the manual quotes to the files in results/."""

import re

import pytest

from tests.docs import figures
from tests.docs.pages import FENCE, ROOT

PAGES = sorted(ROOT.glob("docs/results/*.md"))
# A number with a decimal point or a percent sign, other than a version or a paper's number.
FIGURE = re.compile(r"(?<![\d.])(?<!arXiv )\d+(?:\.\d+(?!\d|\.\d)%?|%)")
NOT_MEASURED_HERE = {
    "translation": "41.02 2.6 0.1 3.5 4.5 26.5 26.8 38.2 38.7 12.5 25.5 25.8 25.9 25.3",
    "length": "0.69 0.55 0.50 0.22 0.33 0.1 6% 80% 77%",
    "addition": "0.1",
    "phase_shift": "0.8",
    "pretrained": "0.1 0.9 11.41",
}
"""Published scores, and settings."""


def unheld(page, held):
    """Returns the figures that are left once each of `held` has been found and taken out."""
    page = " ".join(FENCE.sub("", page).split())
    for quoted in held:
        quoted = " ".join(quoted.split())
        assert quoted in page, f"The files give {quoted!r}, which the page does not say."
        page = page.replace(quoted, "|", 1)
    return set(FIGURE.findall(page)) - {"95%"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_says_what_the_files_say_and_no_more(page):
    held = [figures.text(item) for function in figures.BY_PAGE[page.stem] for item in function()]
    assert held
    assert unheld(page.read_text(), held) == set(NOT_MEASURED_HERE.get(page.stem, "").split())


def test_a_wrong_figure_and_a_stray_one_are_noticed():
    assert unheld("| a | 1.50 |\nIt is 3% or 2.25, on JAX 0.10.2.", ["| a | 1.50 |"]) == {
        "3%",
        "2.25",
    }
    with pytest.raises(AssertionError, match="does not say"):
        unheld("| a | 1.51 |", ["| a | 1.50 |"])


def test_the_readme_repeats_only_figures_of_those_pages():
    results = (ROOT / "README.md").read_text().partition("## Results")[2].partition("\n## ")[0]
    quoted = set(FIGURE.findall(results))
    assert quoted and quoted <= {x for page in PAGES for x in FIGURE.findall(page.read_text())}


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
