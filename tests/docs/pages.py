"""The pages of the manual, and their fenced blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(
    r"^ *(?P<fence>```+|~~~+) *(?P<tag>.*)\n(?P<code>(?:.*\n)*?) *(?P=fence) *$", re.M
)
