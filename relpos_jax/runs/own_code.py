"""A hash of the source of a class from outside the package, and of what that source uses."""

import ast
import inspect
import linecache
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from relpos_jax.data.record import Fingerprint, fingerprint

_PACKAGE = Path(__file__).parents[1]
_SCOPES = (ast.FunctionDef, ast.ClassDef)


def of(kind: type) -> Fingerprint | None:
    """Returns None for a class of the package, and for one whose source Python has not kept.

    Comments, docstrings, formatting and the file's other definitions are left out, so adding a
    variant to the sweep file that defines a scheme does not change that scheme.
    """
    statements: dict[str, None] = {}
    files = []
    for base in kind.__mro__:
        if (file := _file(base)) and not _is_ours(file) and (base is kind or _is_users(file)):
            *scopes, name = base.__qualname__.replace(".<locals>", "").split(".")
            statements |= dict.fromkeys(_used(file, {name}, scopes, set()))
            files.append(file)
    return fingerprint(statements, files[0]) if statements else None


def _file(kind: type) -> str | None:
    """A config file's module is gone once it has run, but its functions know their file."""
    if file := getattr(sys.modules.get(kind.__module__), "__file__", None):
        return file
    members = (inspect.unwrap(x) for x in vars(kind).values() if callable(x))
    functions = filter(inspect.isfunction, members)
    files = (function.__code__.co_filename for function in functions)
    return next((file for file in files if linecache.getlines(file) and _is_users(file)), None)


def _is_ours(file: str) -> bool:
    return Path(file).resolve().is_relative_to(_PACKAGE.resolve())


def _is_users(file: str) -> bool:
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return not (_is_ours(file) or any(map(Path(file).is_relative_to, libraries)))


def _used(file: str, names: set[str], scopes: list[str], seen: set[str]) -> Iterator[str]:
    """Yields the statements that define `names`, and in turn those that they refer to.

    `scopes` are the functions and classes that the definitions are nested in.
    """
    linecache.checkcache(file)
    body = ast.parse("".join(linecache.getlines(file))).body
    visible = list(body)
    for scope in scopes:
        body = [
            x
            for node in body
            if isinstance(node, _SCOPES) and node.name == scope
            for x in node.body
        ]
        visible += body
    chosen: list[ast.stmt] = []
    names.add("*")  # Any name may come from `from helper import *`.
    while new := [x for x in visible if x not in chosen and _defined(x) & names]:
        chosen += new
        names |= {name for statement in new for name in _mentioned(statement)}
    for statement in filter(chosen.__contains__, visible):
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            yield _plain(statement)
        for other, wanted in _imported(statement, file, names):
            if (key := f"{other} {sorted(wanted)}") not in seen:
                seen.add(key)
                yield from _used(other, wanted, [], seen)


def _mentioned(node: ast.AST) -> set[str]:
    """Returns the names that are not a function's own, and with a dot in front, the attributes."""
    found = {name for child in ast.iter_child_nodes(node) for name in _mentioned(child)}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        found.add(node.id)
    elif isinstance(node, ast.Attribute):
        found.add(f".{node.attr}")  # It may be a name in another of the user's modules.
    elif isinstance(node, ast.FunctionDef):
        inner = list(ast.walk(node))
        found -= {x.arg for x in inner if isinstance(x, ast.arg)}
        found -= {x.id for x in inner if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
        found |= _mentioned(node.args)  # A default, as in `scale=scale`, is from outside.
    return found


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _SCOPES):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    found = set()
    for node in ast.walk(statement):
        if isinstance(node, _SCOPES):
            found.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            found |= {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
    return found


def _imported(statement: ast.stmt, file: str, used: set[str]) -> Iterator[tuple[str, set[str]]]:
    """Yields each file of the user's that the statement imports, and the names taken from it."""
    attributes = {name[1:] for name in used if name.startswith(".")}
    for node in ast.walk(statement):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        for alias in node.names:
            if (alias.asname or alias.name).partition(".")[0] not in used:
                continue
            origin = getattr(node, "module", None) or ""
            modules = {
                f"{origin}.{alias.name}".strip("."): attributes,
                origin: used - {"*"} if alias.name == "*" else {alias.name},
            }
            for module, wanted in modules.items():
                if level := getattr(node, "level", 0):
                    other = f"{Path(file).parents[level - 1].joinpath(*module.split('.'))}.py"
                else:
                    other = getattr(sys.modules.get(module), "__file__", None) or ""
                if other.endswith(".py") and _is_users(other):
                    yield other, set(wanted)


def _plain(statement: ast.stmt) -> str:
    for node in ast.walk(statement):
        if isinstance(node, _SCOPES) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(statement)
