"""The package's docstrings as Markdown."""

import functools
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[2]
_SECTION = re.compile(r"^(Args|Attributes|Fields|Results|Returns):\n((?:    .*\n?)+)", re.M)
_EXAMPLE = re.compile(r"^>>> (?:.+\n?)+", re.M)


@functools.cache
def _package() -> Any:
    return griffe.load("relpos_jax", search_paths=[ROOT], allow_inspection=False)


def find(name: str) -> Any:
    """Returns the definition of a public name. Only the source has an attribute's docstring."""
    found = _package()[name.removeprefix("relpos_jax.")]
    return found.final_target if found.is_alias else found


def entries(docstring: str | None, title: str) -> dict[str, str]:
    """Returns the "name: text" entries of the section with that title."""
    sections = dict(_SECTION.findall(inspect.cleandoc(docstring or "")))
    return _entries(sections.get(title, ""))


def _entries(body: str) -> dict[str, str]:
    items = (" ".join(x.split()) for x in re.split(r"\n(?=\S)", textwrap.dedent(body)) if x)
    return dict(item.split(": ", 1) for item in items)


def listed(items: dict[str, str]) -> str:
    return "\n".join(f"- {code(names)}: {text}" for names, text in items.items())


def code(names: str) -> str:
    return ", ".join(f"`{name}`" for name in names.split(", "))


def markdown(docstring: str) -> str:
    """Leaves out the sections that are about a config, which has a page of its own."""

    def section(match: re.Match[str]) -> str:
        title, body = match.groups()
        if title in ("Fields", "Results"):
            return f"Its {title.lower()} are in [the reference of configs](configs.md).\n"
        if title == "Returns":
            return f"**Returns:** {' '.join(body.split())}\n"
        return f"{listed(_entries(body))}\n"

    text = _SECTION.sub(section, docstring)
    return _EXAMPLE.sub(lambda match: f"```pycon\n{match[0].rstrip()}\n```\n", text).strip()
