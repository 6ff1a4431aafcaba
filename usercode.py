"""A checksum of a user's strategy or decoder, so that an edited method never passes for the one that made a run.

It covers the class, its bases, and the functions, classes and constants of the user's that they name. Comments,
docstrings and layout do not count, and neither does the rest of the file.
"""

import ast
import inspect
import sys
import sysconfig
import textwrap
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from files import digest

_HERE = Path(__file__).resolve().parent
_LIBRARIES = (sysconfig.get_path("stdlib"), "-packages")
_OUR_BASES = ("strategies.py", "beyond.py", "authors.py", "networks.py")


def code_checksum(*classes: type) -> str:
    """Empty if all the classes are ours."""
    return _first_checksum(classes)


@cache  # the file may be edited while the program runs
def _first_checksum(classes: tuple[type, ...]) -> str:
    texts: dict[Any, str] = {}
    for kind in classes:
        for base in kind.__mro__:
            if not _is_library(base) and _file_of(base) not in [_HERE / name for name in _OUR_BASES]:
                _collect(base, texts)
    return digest(sorted(texts.values())) if texts else ""


def _file_of(thing: Any) -> Path:
    return Path(getattr(inspect.getmodule(thing), "__file__", None) or "").resolve()


def _is_library(thing: Any) -> bool:
    module = getattr(inspect.getmodule(thing), "__name__", "").partition(".")[0]
    return module in sys.stdlib_module_names - {"__main__"} or any(x in str(_file_of(thing)) for x in _LIBRARIES)


def _collect(thing: Any, texts: dict[Any, str]) -> None:
    """Add a class, function or module, and what it names of the user's."""
    if thing in texts:
        return
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(thing)))
    except (OSError, TypeError, SyntaxError):  # typed into an interpreter or a notebook
        members = vars(thing).values() if inspect.isclass(thing) else [thing]
        plain = [repr(value) for value in members if isinstance(value, int | float)]
        texts[thing] = repr([*plain, *(_compiled(f.__code__) for f in members if inspect.isfunction(f))])
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body.pop(0)
    texts[thing] = ast.unparse(tree)
    known = vars(inspect.getmodule(thing) or thing)
    for name in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & known.keys():
        value = known[name]
        if isinstance(value, int | float | str) or (name.isupper() and _is_literal(value)):
            texts[thing, name] = f"{name} = {value!r}"
        elif isinstance(value, ModuleType) or inspect.isfunction(value) or inspect.isclass(value):
            is_ours = _file_of(value).parent == _HERE and _file_of(value) != _file_of(thing)
            if not is_ours and not _is_library(value):
                _collect(value, texts)


def _is_literal(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_literal, value.items() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None)


def _compiled(code: CodeType) -> list[Any]:
    constants = [_compiled(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return [code.co_code, code.co_names, constants]
