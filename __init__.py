"""The installed package, `ratt_captioning`.

The checkout is flat, so its modules import each other by plain name: `import config`. Installed, those names must
neither be shadowed by a user's own config.py nor hide the `evaluate` of another project. So each of our modules is
loaded as `ratt_captioning.NAME`, with an `import` statement that looks among its siblings first.

The command `ratt` comes through here as well, by launcher.py.
"""

import builtins
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_SIBLINGS = {path.stem: str(path) for path in Path(__file__).parent.glob("*.py")}


def _import_siblings_first(name: str, *args: Any, **options: Any) -> ModuleType:
    if name in _SIBLINGS:
        return import_module(f"{__name__}.{name}")
    return builtins.__import__(name, *args, **options)


class _SiblingLoader(SourceFileLoader):
    """Finds `ratt_captioning.NAME`, and runs it with the import above in place of Python's."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, stem = name.rpartition(".")
        if package != __name__ or stem not in _SIBLINGS:
            return None
        return spec_from_file_location(name, _SIBLINGS[stem], loader=cls(name, _SIBLINGS[stem]))

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_siblings_first}
        super().exec_module(module)


sys.meta_path.insert(0, _SiblingLoader)


def load(run: str | Path, **options: str) -> Any:
    """See `ratt.load`."""
    return _import_siblings_first("ratt").load(run, **options)


def __getattr__(name: str) -> Any:
    """`fit`, `main`, `__version__` and the names in api.py, as ratt.py offers them."""
    if name in _SIBLINGS:  # not imported yet: `from ratt_captioning import config` asks first
        raise AttributeError(name)
    return getattr(_import_siblings_first("ratt"), name)
