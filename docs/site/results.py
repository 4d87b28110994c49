"""Fills in the figures of docs/results/ from the files in results/. Run it as `make reference`.

A comment in a page names a function of tables.py, with its arguments. On the line above a table,
it makes the table's rows. Within a line, it makes the text up to the next `<!-- end -->`.
"""

import re
import shlex
from pathlib import Path
from typing import Any

from docs.site import tables

PAGES = sorted(Path(__file__).parents[1].glob("results/*.md"))
TABLE = re.compile(r"^(?P<start><!-- (?P<call>.+) -->\n\|.*\n\|.*\n)(?:\|.*\n)*", re.M)
# Markdown would end the paragraph at a comment that starts a line.
PHRASE = re.compile(r"(?<=.)(?P<start><!-- (?P<call>[^>\n]+) -->)[^<]*<!-- end -->")


def filled(page: str) -> str:
    page = TABLE.sub(lambda x: x["start"] + "".join(map(_row, _call(x["call"]))), page)
    return PHRASE.sub(lambda x: f"{x['start']}{_call(x['call'])}<!-- end -->", page)


def _call(comment: str) -> Any:
    name, *arguments = shlex.split(comment)
    return getattr(tables, name)(*arguments)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text(encoding="utf-8")), encoding="utf-8")
