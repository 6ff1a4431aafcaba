"""Packaging. The files at the top go into the package, which may claim neither `data` nor `evaluate`.

hatchling runs this, and a wheel does not hold it. An editable install reads the checkout's files in the same way.
"""

import ast
import sys
import tempfile
from collections.abc import Collection
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

PACKAGE = "ratt_captioning"
_EDITABLE = "import runpy\n\nrunpy.run_path({hook!r})['import_from_checkout'](globals())\n"


def modules_of(root: Path) -> dict[Path, Path]:
    """Our files, with their places in the package. Of those at the top, they are all that ours import."""
    places = {file: file.relative_to(root / PACKAGE) for file in (root / PACKAGE).rglob("[!.]*.py")}
    del places[root / PACKAGE / "wheel_hook.py"]
    waiting = list(places)
    for file in waiting:
        for node in ast.walk(ast.parse(file.read_bytes())):
            for name in _imported(node):
                if (top := root / f"{name}.py").is_file() and top not in places:
                    places[top] = Path(top.name)
                    waiting.append(top)
    return places


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module or ""] if isinstance(node, ast.ImportFrom) else []


def packaged(file: Path, top: Collection[str]) -> str:
    """Its source, where `from models import` and `import models` name the package's own copy."""
    source = file.read_bytes()
    lines = source.splitlines(keepends=True)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom) and any(name in top for name in _imported(node)):
            line = lines[node.lineno - 1]
            before, statement = line[: node.col_offset], line[node.col_offset :]
            inside = statement.replace(b"from ", b"from %s." % PACKAGE.encode(), 1)
            whole = b"from %s %s" % (PACKAGE.encode(), statement)
            lines[node.lineno - 1] = before + (whole if isinstance(node, ast.Import) else inside)
    return b"".join(lines).decode()


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class Hook(BuildHookInterface):
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            root = Path(self.root)
            places = modules_of(root)
            top = [file.stem for file in places if file.parent == root]
            self.copies = tempfile.TemporaryDirectory()
            if self.target_name == "sdist":
                build_data["force_include"] |= {str(root / f"{name}.py"): f"{name}.py" for name in top}
                return
            sources = {Path("__init__.py"): _EDITABLE.format(hook=str(root / PACKAGE / "wheel_hook.py"))}
            if version != "editable":
                sources = {place: packaged(file, top) for file, place in places.items()}
                build_data["force_include"][str(root / "inputs")] = f"{PACKAGE}/inputs"
            for place, source in sources.items():
                Path(self.copies.name, place).parent.mkdir(parents=True, exist_ok=True)
                Path(self.copies.name, place).write_text(source, "utf-8")
            build_data["force_include"][self.copies.name] = PACKAGE

        def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
            self.copies.cleanup()

    return Hook


def import_from_checkout(package: dict[str, Any]) -> None:
    """For an editable install, whose own package is empty: fill that, and load its modules as a wheel has them."""
    root = Path(__file__).resolve().parent.parent
    top = [file.stem for file in root.glob("*.py")]

    class Loader(SourceFileLoader):
        def get_code(self, name: str) -> Any:
            return compile(packaged(Path(self.path), top), self.path, "exec")

        @staticmethod
        def find_spec(name: str, *_: object) -> ModuleSpec | None:
            inside = name.removeprefix(f"{PACKAGE}.")
            place = root / (inside if inside in top else name.replace(".", "/"))
            file = place / "__init__.py" if place.is_dir() else place.with_suffix(".py")
            if inside == name or not file.exists():
                return None
            return spec_from_file_location(name, file, loader=Loader(name, str(file)))

    sys.meta_path.insert(0, Loader)
    package["__file__"] = str(root / PACKAGE / "__init__.py")
    exec(Loader(PACKAGE, package["__file__"]).get_code(PACKAGE), package)
