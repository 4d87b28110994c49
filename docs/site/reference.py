"""Writes docs/reference/ from the docstrings, the commands' parsers and the configs' defaults.

Run it as `make reference`. It raises if something public is not described.
"""

import argparse
import ast
import dataclasses
import inspect
import itertools
import random
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import relpos_jax
from docs.site import docstrings
from docs.site.docstrings import ROOT
from relpos_jax import config, models, pretrained, schemes, tasks
from relpos_jax.storage import bundled
from relpos_jax.tasks.algorithmic import problems
from tests.releases import surface

_NOTE = "<!-- Made by `make reference`. To change it, change the docstrings. -->"
_IN_SCHEME = {"share_layers", "initializer"}
"""Options that several schemes have, and that the docstring of `Scheme` describes."""


def python() -> Iterator[str]:
    yield "# Python"
    yield (
        "The names that later releases keep, by module. `rp` stands for `relpos_jax`. In shapes, b "
        "is the batch, n a length, q the queries, k the keys, h the heads, d a head's width and r "
        "the labels. Other letters are widths of your choice. An axis marked # may have size 1. "
        "Examples assume the imports of their module."
    )
    lines = {surface.subject(x): x for x in surface.listed() if x.startswith("relpos_jax.")}
    by_module: dict[str, dict[str, Any]] = {}
    first_names: dict[str, str] = {}
    for name in sorted(lines, key=lambda name: (name.count("."), name.lower())):
        if (owner := name.rpartition(".")[0]) not in lines or docstrings.find(owner).is_module:
            by_module.setdefault(owner, {})[name] = found = docstrings.find(name)
            first_names.setdefault(_identity(name, found), name)
    for module, members in sorted(by_module.items()):
        yield f"## {_short(module)}"
        yield docstrings.find(module).docstring.value.split("\n\n")[0] if "." in module else ""
        for name, found in members.items():
            if first_names[_identity(name, found)] == name and not found.is_module:
                yield from _entry(name, found, lines)
        same = {x: first_names[_identity(x, found)] for x, found in members.items()}
        if others := [f"`{_short(first)}`" for name, first in same.items() if first != name]:
            yield f"This module also has {', '.join(others)}."


def _identity(name: str, found: Any) -> str:
    """A definition is described once for each name that it has, whatever the module."""
    return f"{found.path} {name.rpartition('.')[2]}"


def _short(name: str) -> str:
    """Other modules must be imported by their full names."""
    first = re.split(r"[.(]", f"{name}.")[1]
    return name.replace("relpos_jax", "rp", 1) if first in dir(relpos_jax) else name


def _entry(name: str, found: Any, lines: dict[str, str]) -> Iterator[str]:
    if not found.docstring:
        raise ValueError(f"{name} is public, and has no docstring.")
    yield f"### {_short(name)}"
    if "(" in lines[name]:
        signature = textwrap.fill(_short(lines[name]), 84, subsequent_indent="    ")
        yield f"```python\n{signature}\n```"
    yield docstrings.markdown(found.docstring.value)
    listed = [x.removeprefix(f"{name}.") for x in lines if x.startswith(f"{name}.")]
    arguments = re.findall(r"[(\s](\w+)[=,)]", lines[name])
    for member_name, member in found.all_members.items() if found.is_class else ():
        is_argument = member_name in arguments and not member.is_alias
        if member_name not in listed and not is_argument:
            continue
        if member.docstring:
            text = docstrings.markdown(member.docstring.value)
            yield f"- `{_member(member)}`: {textwrap.indent(text, '  ').strip()}"
        elif member.is_attribute and _member(member) != member_name:
            yield f"- `{_member(member)}`"
        else:
            continue
        listed = [x for x in listed if x != member_name]
    if listed:
        yield f"It also has {docstrings.code(', '.join(listed))}."


def _member(member: Any) -> str:
    """A method with its arguments, or an array with its shape."""
    if member.is_function:
        node = ast.parse(textwrap.dedent(member.source)).body[0]
        assert isinstance(node, ast.FunctionDef)
        node.args.args = node.args.args[1:]
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        return f"{member.name}({ast.unparse(node.args)})"
    # From the source, since griffe takes the # of a shape for a comment.
    shapes = re.findall(r'\[Array, " ?(.+?)"\]', member.source)
    return " ".join([member.name, ", ".join(f"[{shape}]" for shape in shapes)]).strip()


def commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "`relpos NAME` is the installed form of `python -m experiments.NAME`. Those that read a "
        "config also take `--config.FIELD=VALUE`."
    )
    for name, parser in surface.parsers():
        summary, _, details = (parser.description or "").partition("\n")
        yield from (f"## relpos {name}", summary)
        yield f"```text\n{details.strip(chr(10))}\n```" if details.strip() else ""
        yield docstrings.listed({_flag(x): _help(name, x) for x in parser._actions[1:]})


def _flag(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    return " ".join([*action.option_strings, str(value)]).strip()


def _help(command: str, action: argparse.Action) -> str:
    if not action.help:
        raise ValueError(f"{_flag(action)} of relpos {command} has no help.")
    text = re.sub(
        r"one of: .*", "the name of [a bundled one](configs.md#bundled-configs)", action.help
    )
    is_required = action.required and action.nargs != "*"
    choices = f"; one of {', '.join(action.choices)}" if action.choices else ""
    return f"{text}{choices}{' (required)' if is_required else ''}"


def configs() -> Iterator[str]:
    yield "# Configs"
    yield "Every field with its default. Set one with `--config.NAME=VALUE`."
    common = config.flatten(config.defaults().to_dict())
    texts = docstrings.entries(config.defaults.__doc__, "Fields")
    for names, text in docstrings.entries(models.Architecture.__doc__, "Attributes").items():
        texts[", ".join(f"model.{name}" for name in names.split(", "))] = text
    yield "## Every task"
    yield _table({x: v for x, v in common.items() if x.count(".") < 2}, texts)
    yield "## Schemes"
    yield "A scheme's options are the fields `position.NAME.OPTION`. Only those in use are read."
    yield "\n".join(map(_scheme, schemes.SCHEMES))
    for name in tasks.TASKS:
        kind = tasks.find(name)
        defaults = surface.resolve(f"relpos_jax.tasks.{name}.defaults")
        texts = docstrings.entries(defaults.__doc__, "Fields")
        texts |= docstrings.entries(pretrained.default_options.__doc__, "Fields")
        yield from (f"## {name}", _table(config.flatten(kind.defaults()), texts))
        yield "Its `results.json` has:"
        yield docstrings.listed(docstrings.entries(kind.__doc__, "Results"))
    yield from _problems()
    yield "## Bundled configs"
    files = bundled.files("configs").items()
    summaries = {x: ast.get_docstring(ast.parse(file.read_bytes())) or "" for x, file in files}
    yield docstrings.listed({x: _first_paragraph(y) for x, y in summaries.items()})


def _table(defaults: dict[str, Any], texts: dict[str, str]) -> str:
    rows, left = ["| Field | Default | Meaning |", "|---|---|---|"], set(defaults)
    for names, text in texts.items():
        if fields := [name for name in names.split(", ") if name in defaults]:
            values = ", ".join(f"`{defaults[name]!r}`" for name in fields)
            rows.append(f"| {docstrings.code(', '.join(fields))} | {values} | {text} |")
            left -= set(fields)
    if left:
        raise ValueError(f"No docstring describes the config fields {sorted(left)}.")
    return "\n".join(rows)


def _scheme(name: str) -> str:
    kind: Any = schemes.SCHEMES[name]
    options = dataclasses.asdict(kind())
    if unknown := [x for x in options.keys() - _IN_SCHEME if x not in kind.__doc__]:
        raise ValueError(f"The docstring of {kind.__name__} does not describe {unknown}.")
    listed = ", ".join(f"`{option}={value!r}`" for option, value in options.items())
    link = f"[`{kind.__name__}`](python.md#rp{kind.__name__.lower()})"
    return f"- `{name}`, {link}: {_summary(kind)}" + f" Options: {listed}." * bool(listed)


def _problems() -> Iterator[str]:
    yield "## Problems"
    yield (
        "These are the values of `data.problem`, each with an example of length 2. There is also "
        "`scan`, whose length counts the actions in its answer."
    )
    for module, named in itertools.groupby(
        problems.GENERATORS.items(), lambda entry: inspect.getmodule(entry[1])
    ):
        rows = []
        for name, generate in named:
            prompt, answer, _ = generate(random.Random(0), 2)
            rows.append(f"- **{name}**: `{prompt}` gives `{answer}`. {_summary(generate)}".strip())
        yield from (_summary(module), "\n".join(rows))


def _summary(described: Any) -> str:
    return docstrings.markdown(_first_paragraph(described.__doc__ or ""))


def _first_paragraph(text: str) -> str:
    return " ".join(text.split("\n\n")[0].split())


def pages() -> dict[str, str]:
    return {
        f"docs/reference/{page.__name__}.md": "\n\n".join([_NOTE, *filter(None, page())]) + "\n"
        for page in (python, commands, configs)
    }


if __name__ == "__main__":
    for path, content in pages().items():
        (ROOT / path).write_text(content, encoding="utf-8")
