"""The product around the papers' files, which lie at the top of the checkout. When installed, it holds those too."""

import importlib
from typing import Any

_OFFERED = ("main", "fit", "load", "setting", "word_loss", "__version__")  # besides the classes


def __getattr__(name: str) -> Any:
    """`main`, `fit`, `load` and all else that ratt.py offers, imported on first use."""
    if name in (*_OFFERED, "config", "data") or name[0].isupper():
        import ratt

        prefix = ratt.__name__.removesuffix("ratt")  # when installed, the package's name
        return importlib.import_module(prefix + name) if name in ("config", "data") else getattr(ratt, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
