"""Sphinx's settings. The site's root is the repository's, so the pages' links work in both."""

import posixpath
import re
from typing import Any

project = "relpos_jax"
extensions = ["myst_nb"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md", "docs/*.ipynb", "results/**.md"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # The tests run the notebook. The site shows its stored outputs.
html_theme = "furo"
html_theme_options = {"light_css_variables": {"code-font-size": "72%"}}  # For 100 columns.
html_title = project
html_show_copyright = html_show_sphinx = html_copy_source = False


def add_navigation(app: Any, name: str, source: list[str]) -> None:
    """Makes the sidebar from the sections and links of the index, which stays plain Markdown."""
    if name.startswith("results/"):
        source[0] = f"---\norphan: true\n---\n{source[0]}"
    for section in source[0].split("\n## ")[1:] if name == root_doc else ():
        links = re.findall(r"^(?:- |\| )\[(.+?)\]\((\S+?)\.(?:md|ipynb)\)", section, re.M)
        entries = "\n".join(f"{title} </{posixpath.normpath(f'docs/{x}')}>" for title, x in links)
        source[0] += (
            f"\n```{{toctree}}\n:hidden:\n:caption: {section.splitlines()[0]}\n\n{entries}\n```\n"
        )


def setup(app: Any) -> None:
    app.connect("source-read", add_navigation)
