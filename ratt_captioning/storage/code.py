"""Checksums of code, so that an edited method never passes for the one that made a run.

A file counts whole, but for its comments, docstrings, layout and `if __name__ == "__main__"` block.
"""

import ast
import dis
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from config import INPUTS, VERSION
from ratt_captioning.files import digest, read_json

RELEASE = INPUTS / "release.json"  # the version and `our_checksums` as released; tests/stamp_release.py writes it
_PACKAGE = Path(__file__).resolve().parent.parent
_TOP_NAMES = ("ratt", "config", "data", "models", "strategies", "train", "evaluate")
_TOP = {name: INPUTS.with_name(f"{name}.py") for name in _TOP_NAMES}
# These compute nothing that a run stores, or only its settings, which are compared one by one.
_NOT_COMPUTING = {
    "ratt",
    "config",
    "declaring",
    "resolving",
    "settings",
    "commands",
    "reports",
    "storage",
    "wheel_hook",
}


class Code(NamedTuple):
    """The code that a run is made with. Code as we released it leaves both empty, so an upgrade is no edit."""

    users: str = ""  # a checksum of a user's strategy and decoder
    edits: str = ""  # `edited_files`, with commas


def code_of(*classes: type) -> Code:
    return Code(_users_checksum(classes), ", ".join(edited_files()))


def edited_files() -> list[str]:
    """Those of our files that compute and are not as released, each as "NAME CHECKSUM"."""
    released = read_json(RELEASE)["files"]
    return [f"{name} {checksum}" for name, checksum in our_checksums().items() if checksum != released.get(name)]


def is_stamped() -> bool:
    """Whether RELEASE describes this version. If not, what changed since the last one cannot be told from an edit."""
    return read_json(RELEASE)["version"] == VERSION


@cache
def our_checksums() -> dict[str, str]:
    """By file. They are the same in a checkout and when installed."""
    files = {f"{name}.py": path for name, path in _TOP.items()}
    files |= {path.relative_to(_PACKAGE).as_posix(): path for path in _PACKAGE.rglob("[!.]*.py")}
    computing = sorted(name for name in files if name.split("/")[0].removesuffix(".py") not in _NOT_COMPUTING)
    return {name: digest(_meaning(ast.parse(files[name].read_bytes())))[:8] for name in computing}


def _meaning(node: Any) -> Any:
    """A syntax tree as lists and text, alike in every version of Python."""
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_idle(item)]
    if isinstance(node, ast.Import | ast.ImportFrom):  # a wheel takes the same names from other places
        return _meaning(node.names)
    if isinstance(node, ast.AST):
        return [
            type(node).__name__,
            {key: _meaning(part) for key, part in ast.iter_fields(node) if part not in (None, [])},
        ]
    return ascii(node)


def _is_idle(node: Any) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    at_the_top = isinstance(node, ast.If) and node.col_offset == 0
    return is_docstring or (at_the_top and ast.unparse(node.test) == "__name__ == '__main__'")


# A user's code.


@cache  # for the classes as they were defined, since their files may be edited while the program runs
def _users_checksum(classes: tuple[type, ...]) -> str:
    found: set[str] = set()
    for kind in (base for one in classes for base in one.__mro__):
        if file := _users_file(kind.__module__):
            found.update(_with_imports(kind.__module__, file))
        elif _has_no_file(kind.__module__):
            found.update(_typed_in(kind, seen=set()))
    return digest(sorted(found)) if found else ""


def _users_file(module: str) -> Path | None:
    """The module's source, unless it is ours or a library's."""
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "").resolve()
    is_ours = file in _TOP.values() or file.is_relative_to(_PACKAGE)
    is_library = file.is_relative_to(sysconfig.get_path("stdlib")) or {"site-packages", "dist-packages"} & {*file.parts}
    return file if file.suffix == ".py" and not is_ours and not is_library else None


def _has_no_file(module: str) -> bool:
    is_pythons = module.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    return not is_pythons and not Path(getattr(sys.modules.get(module), "__file__", None) or "").is_file()


def _with_imports(first: str, file: Path) -> Iterator[str]:
    """The checksums of a module's file, and of the user's files that it imports, in turn."""
    modules = [(first, file)]
    for module, path in modules:
        tree = ast.parse(path.read_bytes())
        yield digest(_meaning(tree))
        for name in _imported(tree, module):
            if (found := _users_file(name)) and (name, found) not in modules:
                modules.append((name, found))


def _imported(tree: ast.Module, module: str) -> Iterator[str]:
    """The names that a module imports. Some are no modules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), sys.modules[module].__package__)
            yield from (source, *(f"{source}.{alias.name}" for alias in node.names))


def _typed_in(thing: Any, seen: set[int]) -> Iterator[str]:
    """A notebook has no file. Its classes and functions count as compiled, with the values that they read."""
    thing = inspect.unwrap(thing) if inspect.isroutine(thing) or hasattr(thing, "cache_info") else thing
    if not (callable(thing) or inspect.ismodule(thing)):
        yield re.sub(r" at 0x\w+", "", repr(thing))
    elif inspect.ismodule(thing) and (file := _users_file(thing.__name__)):
        yield from _with_imports(thing.__name__, file)
    elif file := _users_file(getattr(thing, "__module__", "")):
        yield from _with_imports(thing.__module__, file)
    elif id(thing) not in seen and _has_no_file(getattr(thing, "__module__", "builtins")):
        seen.add(id(thing))
        parts = [part for name, part in vars(thing).items() if callable(part) or not name.startswith("_")]
        codes = [thing.__code__] if inspect.isfunction(thing) else []
        for code in codes:
            codes += [inner for inner in code.co_consts if inspect.iscode(inner)]
            yield repr([code.co_code, code.co_names, [one for one in code.co_consts if not inspect.iscode(one)]])
            read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
            parts += [thing.__globals__[name] for name in read if name in thing.__globals__]
        yield from (text for part in parts for text in _typed_in(part, seen))
