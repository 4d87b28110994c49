"""Half a million tokens of plain English, for fine-tuning a model that never saw spaced-out text.

They are the paragraphs of WikiText-2's raw validation and test files (Merity et al. 2016).
"""

import re
from collections.abc import Iterable

from relpos_jax.data import downloads, text

NAME = "wikitext2_excerpt"

_JOINS = {
    r" @(.)@ ": r"\1",
    r" ([.,;:!?%)\]]|'s\b|n't\b)": r"\1",
    r"([(\[$]) ": r"\1",
    r'" (.*?) "': r'"\1"',
}


def read() -> list[str]:
    paths = downloads.locate("wikitext2", ["wiki.valid.raw", "wiki.test.raw"])
    return paragraphs(line for path in paths for line in text.read_lines(path))


def paragraphs(lines: Iterable[str]) -> list[str]:
    """Leaves out headings and blank lines, and closes the gaps around punctuation.

    >>> paragraphs([" = Title = ", " ", " Ann 's 1 @.@ 5 @-@ hour ( \\" long \\" ) walk . "])
    ['Ann\\'s 1.5-hour ("long") walk.']
    """
    kept = "\n".join(line for line in map(str.strip, lines) if line and not line.startswith("="))
    for pattern, joined in _JOINS.items():
        kept = re.sub(pattern, joined, kept)
    return kept.split("\n")
