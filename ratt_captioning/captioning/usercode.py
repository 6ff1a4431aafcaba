"""A checksum of a user's strategy or decoder, so that an edited method never passes for the one that made a run.

It covers the class, its bases, and the functions, classes, modules and values of the user's that they read by a global
name. Comments, docstrings and layout do not count, and neither does the rest of the file.
"""

import ast
import dis
import inspect
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from config import INPUTS
from ratt_captioning.files import digest

_PACKAGE = Path(__file__).resolve().parent.parent
_TOP = ("ratt", "config", "data", "models", "strategies", "train", "evaluate")  # a user's files may lie beside these
_TOP_FILES = {INPUTS.with_name(f"{name}.py") for name in _TOP}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_Texts = dict[Any, str]  # what has been covered so far, each with the text that stands for it


def code_checksum(*classes: type) -> str:
    """Empty if all the classes are ours."""
    return _first_checksum(classes)


@cache  # the file may be edited while the program runs
def _first_checksum(classes: tuple[type, ...]) -> str:
    texts: _Texts = {}
    for kind in classes:
        for base in kind.__mro__:
            _add_definition(base, texts)
    return digest(sorted(texts.values())) if texts else ""


def _is_users(thing: Any) -> bool:
    module = inspect.getmodule(thing)
    if getattr(module, "__name__", "").partition(".")[0] in sys.stdlib_module_names - {"__main__"}:
        return False
    file = Path(getattr(module, "__file__", None) or "").resolve()
    is_ours = file in _TOP_FILES or file.is_relative_to(_PACKAGE)
    is_library = file.is_relative_to(sysconfig.get_path("stdlib")) or not _LIBRARY_FOLDERS.isdisjoint(file.parts)
    return not is_ours and not is_library


def _tree_of(thing: Any) -> ast.Module | None:
    """Its source without docstrings. None for what was typed into an interpreter or a notebook."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(thing)))
        compile(tree, "", "exec")  # which a nested definition may not, away from its function
    except (OSError, TypeError, SyntaxError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body[:1] = [] if len(node.body) > 1 else [ast.Pass()]
    return ast.fix_missing_locations(tree)


def _add_definition(thing: Any, texts: _Texts) -> None:
    """A class, a function or a module, and what it reads."""
    if thing in texts or not _is_users(thing):
        return
    if tree := _tree_of(thing):
        texts[thing] = ast.unparse(tree)
        if module := inspect.getmodule(thing):
            _add_globals(compile(tree, "", "exec"), vars(module), texts)
        return
    members = list(vars(thing).values()) if inspect.isclass(thing) else [thing]
    functions = [function for function in map(_unwrapped, members) if inspect.isfunction(function)]
    numbers = [member for member in members if isinstance(member, int | float)]
    texts[thing] = repr([numbers, [_compiled(function.__code__) for function in functions]])
    for function in functions:
        _add_globals(function.__code__, function.__globals__, texts)


def _add_globals(code: CodeType, known: dict[str, Any], texts: _Texts) -> None:
    for name in set(_global_names(code)) & known.keys():
        value = _unwrapped(known[name])
        key = id(known), name
        if inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value):
            _add_definition(value, texts)
        elif key in texts or name.startswith("__"):
            continue
        elif not isinstance(value, int | float | str) and (statements := _assignments(name, known)).body:
            texts[key] = ast.unparse(statements)  # an object may change as the program runs; how it was made does not
            _add_globals(compile(statements, "", "exec"), known, texts)
        else:
            texts[key] = f"{name} = " + re.sub(r" at 0x\w+", "", repr(value))


def _assignments(name: str, known: dict[str, Any]) -> ast.Module:
    """The statements at the top of a module that give a name its value."""
    tree = _tree_of(sys.modules.get(known.get("__name__", "")))
    found: list[ast.stmt] = []
    for node in tree.body if tree else ():
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(part, ast.Name) and part.id == name for target in targets for part in ast.walk(target)):
                found.append(node)
    return ast.Module(found, type_ignores=[])


def _unwrapped(value: Any) -> Any:
    """The function behind a decorator."""
    return inspect.unwrap(value) if callable(value) and not inspect.isclass(value) else value


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _compiled(code: CodeType) -> list[Any]:
    constants = [_compiled(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return [code.co_code, code.co_names, constants]
