"""Checksums of the code that a run uses, so that an edited method never passes for the one that made a run.

A run uses the files of its strategy, decoder, encoder and training loop, and all that those import. A file counts
whole, but for its comments, docstrings, layout and `if __name__ == "__main__"` block.
"""

import ast
import dis
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import Distribution
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from base import digest, read_json
from config import Trait
from ratt_captioning.settings import INPUTS

RELEASE = INPUTS / "release.json"  # the version and our files' checksums as released; tests/stamp_release.py writes it
EARLIER = "earlier "  # marks an edit of the run that a run went on from
_PACKAGE = Path(__file__).resolve().parent.parent
_CHECKOUT = INPUTS.parent  # in a wheel, that is the package itself
_TOP = ("base", "config", "data", "evaluate", "fast", "models", "ratt", "strategies", "train")
_TOP_PREFIX = Trait.__module__.removesuffix("config")  # when installed, the package's name
# These compute nothing that a run stores, or only its settings and its data, which are compared by value.
_NOT_COMPUTING = "ratt api config settings scoring wheel_hook __init__ commands datasets reports storage"


class Code(NamedTuple):
    """The code that a run is made with. Code as we released it leaves no checksum, so an upgrade is no edit."""

    users: str = ""  # a checksum of a user's strategy and decoder
    files: Mapping[str, str] = {}  # each other file that the run uses, with its checksum if that is not as released
    earlier: Sequence[str] = ()  # the edits of the run that it goes on from

    @property
    def edits(self) -> list[str]:
        own = [f"{name} {checksum}" for name, checksum in self.files.items() if checksum]
        return own + [EARLIER + edit.removeprefix(EARLIER) for edit in self.earlier if edit and edit not in own]


def code_of(*classes: type, modules: Sequence[str] = ()) -> Code:
    bases = [base.__module__ for kind in classes for base in kind.__mro__]
    return Code(_users_checksum(classes), _our_files(*(base for base in bases if _is_ours(_file_of(base))), *modules))


def edits_in(*modules: str, folder: str = "") -> list[str]:
    """For the key of a cache, which must not outlive an edit to some modules or to what they import."""
    return Code(files=_our_files(*modules, folder=folder)).edits


@cache  # as they were when the program began to use them
def _our_files(*modules: str, folder: str = "") -> dict[str, str]:
    """`Code.files` of some modules. Of the files that they import, ours count only within `folder`."""

    def counts(file: Path) -> bool:
        return _computes(file) and _name(file).startswith(folder) if _is_ours(file) else _is_users(file)

    released = read_json(RELEASE)["files"]
    found = sorted((_name(file), checksum[:8]) for file, checksum in _with_imports(modules, counts).items())
    return {name: "" if checksum == released.get(name) else checksum for name, checksum in found}


def _with_imports(modules: Sequence[str], counts: Callable[[Path], bool]) -> dict[Path, str]:
    """The checksums of some modules' files and of those that they import, in turn, as far as each `counts`."""
    found = {}
    waiting = [(module, _file_of(module)) for module in modules]
    for module, file in waiting:
        if file not in found and file.is_file() and counts(file):
            tree = ast.parse(file.read_bytes())
            found[file] = digest(_meaning(tree))
            for name, is_in_function in _imported(tree, module):
                beside = _CHECKOUT / f"{name}.py"  # which need not have been imported yet
                is_beside = (_is_ours(file) or module.startswith(_PACKAGE.name)) and beside.exists()
                place = (_TOP_PREFIX + name, beside) if is_beside else (name, _file_of(name))
                is_one_choice = is_in_function and _is_ours(place[1])  # of several, and a run names its own
                if not is_one_choice:
                    waiting.append(place)
    return found


def _imported(tree: ast.Module, module: str) -> Iterator[tuple[str, bool]]:
    """The names that a module imports, of which some are no modules, and whether a function does so."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node.col_offset > 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = getattr(sys.modules.get(module), "__package__", "")
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((name, node.col_offset > 0) for name in (source, *(f"{source}.{a.name}" for a in node.names)))


def _file_of(module: str) -> Path:
    """For a module that has none, a folder."""
    return Path(getattr(sys.modules.get(module), "__file__", None) or "/").resolve()


def _is_ours(file: Path) -> bool:
    return file.is_relative_to(_PACKAGE) or (file.parent == _CHECKOUT and file.stem in _TOP)


def _is_users(file: Path) -> bool:
    is_library = file.is_relative_to(sysconfig.get_path("stdlib")) or {"site-packages", "dist-packages"} & {*file.parts}
    if file.suffix != ".py" or is_library or _is_ours(file):
        return False
    return not any(file in _installed_in(folder) for folder in file.parents)


@cache
def _installed_in(folder: Path) -> set[Path]:
    """`pip install --target` puts libraries into any folder, also beside a user's files."""
    return {folder / file for found in folder.glob("*.dist-info") for file in Distribution.at(found).files or ()}


def _computes(file: Path) -> bool:
    return set(_name(file).removesuffix(".py").split("/")).isdisjoint(_NOT_COMPUTING.split())


def _name(file: Path) -> str:
    roots = [root for root in (_PACKAGE, _CHECKOUT, file.parent.parent) if file.is_relative_to(root)]
    return file.relative_to(roots[0]).as_posix()


def _meaning(node: Any) -> Any:
    """A syntax tree as lists and text, alike in every version of Python."""
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_idle(item)]
    if isinstance(node, ast.Import | ast.ImportFrom):  # a wheel takes the same names from other places
        return _meaning(node.names)
    if isinstance(node, ast.AST):
        parts = {key: _meaning(part) for key, part in ast.iter_fields(node) if part not in (None, [])}
        return [type(node).__name__, parts]
    return ascii(node)


def _is_idle(node: Any) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    at_the_top = isinstance(node, ast.If) and node.col_offset == 0
    return is_docstring or (at_the_top and ast.unparse(node.test) == "__name__ == '__main__'")


@cache  # for the classes as they were defined, since their files may be edited while the program runs
def _users_checksum(classes: tuple[type, ...]) -> str:
    found = {checksum for kind in classes for base in kind.__mro__ for checksum in _users_code(base, seen=set())}
    return digest(sorted(found)) if found else ""


def _users_code(thing: Any, seen: set[int]) -> Iterator[str]:
    """A notebook has no file. Its classes and functions count as compiled, with the values that they read."""
    thing = inspect.unwrap(thing) if inspect.isroutine(thing) or hasattr(thing, "cache_info") else thing
    module = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None) or "builtins"
    is_pythons = module.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    if not (callable(thing) or inspect.ismodule(thing)):
        yield re.sub(r" at 0x\w+", "", repr(thing))
    elif _file_of(module).is_file() or is_pythons or inspect.ismodule(thing):
        yield from _with_imports([module], _is_users).values()
    elif id(thing) not in seen:
        seen.add(id(thing))
        parts = [part for name, part in vars(thing).items() if callable(part) or not name.startswith("_")]
        codes = [thing.__code__] if inspect.isfunction(thing) else []
        for code in codes:
            codes += [inner for inner in code.co_consts if inspect.iscode(inner)]
            yield repr([code.co_code, code.co_names, [one for one in code.co_consts if not inspect.iscode(one)]])
            read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
            parts += [thing.__globals__[name] for name in read if name in thing.__globals__]
        yield from (text for part in parts for text in _users_code(part, seen))
