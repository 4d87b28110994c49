"""Keeps surface.txt, the list of what later releases keep working. `make reference` runs it.

It adds the commands, flags, bundled configs and config fields, the names of `relpos_jax` itself,
and those exports and members of listed modules and classes that the handwritten manual shows. To
promise any other name, write it on a line of the list. Only `--allow_breaks` takes one back.
"""

import argparse
import ast
import functools
import importlib
import inspect
import json
import pkgutil
import re
import runpy
import sys
import typing
from pathlib import Path
from unittest import mock

import flax.linen

import relpos_jax
from relpos_jax import config, tasks
from relpos_jax.storage import bundled
from relpos_jax.tasks.base import Task
from tests.docs.pages import FENCE, PAGES, ROOT

LIST = Path(__file__).with_name("surface.txt")
HEADER = """\
# What later releases keep working. `make reference` updates it; surface.py says how.
# A default of ... is no literal. A class without arguments here is not for users to construct.
# A record's arguments are its attributes too. The values of config fields may improve.
"""
TO_SUBCLASS = (relpos_jax.Scheme, Task)
"""Users need all their members."""


def listed():
    return [line for line in LIST.read_text().splitlines() if line and not line.startswith("#")]


def subject(line):
    """A line without its signature or default."""
    return line.partition(" = ")[0].partition("(")[0]


def resolve(name):
    *path, last = name.split(".")
    owner = pkgutil.resolve_name(".".join(path))
    if last in fields(owner) and not hasattr(owner, last):
        return None  # A field without a default.
    return getattr(owner, last) if hasattr(owner, last) else importlib.import_module(name)


def fields(owner):
    """The attributes that a class and its bases declare, with or without a value."""
    return [name for x in getattr(owner, "__mro__", ()) for name in inspect.get_annotations(x)]


class _Default:
    """Prints a default as Python. One that is no literal has only its presence recorded."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        try:
            ast.literal_eval(repr(self.value))
        except (ValueError, SyntaxError):
            return "..."
        return repr(self.value)


def describe(name, value):
    is_type_alias = typing.get_origin(value) or value is typing.Any
    if (
        not callable(value)
        or is_type_alias
        or (inspect.isclass(value) and issubclass(value, Exception))
    ):
        return name
    parameters = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else _Default(p.default)
        )
        for p in inspect.signature(value).parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters)}"


@functools.cache
def shown():
    """The words that the handwritten manual uses as code, other than for contributors."""
    pages = [page.read_text(encoding="utf-8") for page in PAGES if page.stem != "architecture"]
    code = [x["code"] for page in pages for x in FENCE.finditer(page) if x["tag"] == "python"]
    code += [x for page in pages for x in re.findall(r"`(.+?)`", FENCE.sub("", page))]
    cells = json.loads((ROOT / "docs/tutorial.ipynb").read_bytes())["cells"]
    code += ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    return set(re.findall(r"\w+", re.sub(r"#.*", "", "\n".join(code))))


def members(kind, promised):
    """The public members of a class, less those that it has from Flax or from a promised base."""
    bases = [x for x in kind.__mro__[1:] if x in promised]
    ours = [x for x in kind.__mro__ if x.__module__.startswith("relpos_jax.")]
    skipped = {"setup", "replace", *(name for x in bases for name in [*dir(x), *fields(x)])}
    if issubclass(kind, flax.linen.Module):
        skipped |= set(dir(flax.linen.Module))
    names = dict.fromkeys(name for x in ours for name in [*inspect.get_annotations(x), *vars(x)])
    return [x for x in names if x not in skipped and (x == "__call__" or x[0] != "_")]


def exported(modules):
    for module in sorted(modules):
        if inspect.ismodule(found := pkgutil.resolve_name(module)):
            yield from (f"{module}.{name}" for name in getattr(found, "__all__", ()))


def parsers():
    """Each command's name and parser."""

    class Parsing(Exception):
        pass

    def stop(parser, *args):
        raise Parsing(parser)

    for command, file in bundled.files("experiments").items():
        try:
            with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
                runpy.run_path(str(file))["main"]()
        except Parsing as parsing:
            yield command, parsing.args[0]


def flags():
    for command, parser in parsers():
        for action in parser._actions[1:]:
            for flag in action.option_strings or [action.dest.upper()]:
                default = "required" if action.required else repr(action.default)
                yield f"relpos {command} {flag} = {default}"
                yield from (f"relpos {command} {flag} {x}" for x in action.choices or ())


def config_fields():
    yield from (f"config {name}" for name in bundled.files("configs"))
    sections = {"any": config.defaults().to_dict()}
    sections |= {name: tasks.find(name).defaults() for name in tasks.TASKS}
    for task, values in sections.items():
        yield from (f"field {task} {name}" for name in config.flatten(values))


def exists(name):
    try:
        resolve(name)
    except (ImportError, AttributeError):
        return False
    return True


def python(lines):
    """Today's line for each name that `lines` has, and for each that is to be added."""
    old = {subject(x): x for x in lines if x.startswith("relpos_jax.") and exists(subject(x))}
    values = {name: resolve(name) for name in old}
    modules = {"relpos_jax", *(name.rpartition(".")[0] for name in old)}
    for name in sorted(exported(modules), key=lambda name: name.count(".")):
        is_new = not any(resolve(name) is x for x in values.values())
        if name.count(".") == 1 or (is_new and name.rpartition(".")[2] in shown()):
            values[name] = resolve(name)
    classes = {name: x for name, x in values.items() if inspect.isclass(x)}
    bare = {name for name in classes if old.get(name) == name}
    for name, kind in classes.items():
        arguments = () if name in bare else re.findall(r"[( ](\w+)[=,)]", describe(name, kind))
        for member in members(kind, list(classes.values())):
            is_needed = kind in TO_SUBCLASS or member in {"__call__", *shown()}
            if is_needed and member not in arguments:
                values[f"{name}.{member}"] = resolve(f"{name}.{member}")
    return [name if name in bare else describe(name, values[name]) for name in sorted(values)]


def present(lines):
    return [*python(lines), *flags(), *config_fields()]


def breaks(promised, actual):
    """Says how each of the lines `promised` is not kept by the lines `actual`."""
    now = {subject(line): line for line in actual}
    for line in promised:
        name = subject(line)
        if name not in now:
            yield f"{name}: it is gone"
        elif " = " in line and line != now[name]:
            yield f"{name}: its default has changed"
        elif line.startswith(f"{name}("):
            why = breach(line, now[name]) if "(" in now[name] else "it can no longer be called"
            yield from [f"{name}: {why}"] if why else []


def breach(promised, actual):
    """Says why a call that suits the signature `promised` may not suit `actual`, if it may not."""
    old, new = (_parameters(line[line.index("(") :]) for line in (promised, actual))
    for name, (place, default) in old.items():
        if name not in new:
            return f"it has lost {name}"
        if place is not None and new[name][0] != place:
            return f"{name} has moved"
        if default is not None and new[name][1] != default:
            return f"the default of {name} has changed"
    needed = [name for name in new.keys() - old.keys() if new[name][1] is None]
    return f"it now needs {needed[0]}" if needed else None


def _parameters(signature):
    """The place and the default of each parameter; None where it has none."""
    own = ast.parse(f"def f{signature}: pass").body[0].args
    ordered = own.posonlyargs + own.args
    defaults = [None] * (len(ordered) - len(own.defaults)) + own.defaults + own.kw_defaults
    places = [*range(len(ordered)), *[None] * len(own.kwonlyargs)]
    found = {
        x.arg: (place, default and ast.unparse(default))
        for x, place, default in zip(ordered + own.kwonlyargs, places, defaults, strict=True)
    }
    return found | {stars: (None, "") for stars, x in [("*", own.vararg), ("**", own.kwarg)] if x}


if __name__ == "__main__":
    updated = present(listed())
    if broken := list(breaks(listed(), updated)):
        print(*broken, sep="\n")
        if "--allow_breaks" not in sys.argv:
            sys.exit(
                "Mend these. Or give users the step to take in CHANGELOG.md, and run "
                "`make reference SURFACE_FLAGS=--allow_breaks`."
            )
    LIST.write_text(HEADER + "".join(f"{line}\n" for line in updated))
