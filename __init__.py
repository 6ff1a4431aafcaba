"""The installed package: `ratt_captioning.load(RUN)`.

The modules are flat and import each other by plain name. Imported from here, they get an `import` that finds their
siblings inside this package, so a user's own config.py or `evaluate` is neither read nor hidden.
"""

import builtins
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_FILES = {path.stem: str(path) for path in Path(__file__).parent.glob("*.py") if path.stem != "launcher"}


def _import(name: str, *args: Any, **options: Any) -> ModuleType:
    return import_module(f"{__name__}.{name}") if name in _FILES else builtins.__import__(name, *args, **options)


class _Sibling(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, stem = name.rpartition(".")
        ours = package == __name__ and stem in _FILES
        return spec_from_file_location(name, _FILES[stem], loader=cls(name, _FILES[stem])) if ours else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


sys.meta_path.insert(0, _Sibling)


def load(run: str | Path, **options: str) -> Any:
    """See `ratt.load`."""
    return _import("ratt").load(run, **options)
