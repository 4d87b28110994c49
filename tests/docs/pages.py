"""The pages of the manual, and their fenced blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# The reference's examples are doctests.
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("docs/results/*.md")])
FENCE = re.compile(
    r"^ *(?P<fence>```+|~~~+) *(?P<tag>.*)\n(?P<code>(?:.*\n)*?) *(?P=fence) *$", re.M
)
