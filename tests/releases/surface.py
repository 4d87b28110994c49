"""Describes the public surface of the code at hand, in the lines of surface.txt.

`python -m tests.releases.surface` prints the lines that the list lacks.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import pkgutil
import runpy
from pathlib import Path
from unittest import mock

import flax.linen

import relpos_jax
from relpos_jax import config, tasks
from relpos_jax.storage import bundled

LIST = Path(__file__).with_name("surface.txt")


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
    return [f.name for f in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []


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
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return name
    parameters = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else _Default(p.default)
        )
        for p in inspect.signature(value).parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters)}"


def with_members(name):
    """The line of a name and, for a class, those of what it defines itself."""
    value = resolve(name)
    yield describe(name, value)
    if inspect.isclass(value):
        of_flax = {"setup", "replace"}
        if hasattr(value, "init_with_output"):
            of_flax |= {"name", "scope", *fields(flax.linen.MultiHeadAttention)}
        for member in dict.fromkeys([*fields(value), *vars(value)]):
            if member == "__call__" or not (member.startswith("_") or member in of_flax):
                found = None if member in fields(value) else getattr(value, member)
                yield describe(f"{name}.{member}", found)


def exported():
    """Every name in an `__all__`."""
    root = Path(relpos_jax.__file__).parent
    for file in sorted(root.rglob("*.py")):
        if "__all__" in file.read_text():
            parts = file.relative_to(root.parent).with_suffix("").parts
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            yield from (f"{module.__name__}.{name}" for name in module.__all__)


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
        yield from (f"field {task} {name} = {x!r}" for name, x in config.flatten(values).items())


def present():
    python, seen = [], []
    for name in exported():
        # A second path to a class needs no lines for its members.
        is_new = resolve(name) not in seen
        python += with_members(name) if is_new else [describe(name, resolve(name))]
        seen.append(resolve(name))
    return [*python, *flags(), *config_fields()]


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


def unlisted():
    """A new argument needs a line too, beside the old one."""
    known = set(listed())
    return [line for line in present() if line not in known]


if __name__ == "__main__":
    print("\n".join(unlisted()))
