"""The machinery that serves the seven files at the top of the checkout. An installed package holds those too."""

from typing import Any

_OFFERED = ("main", "fit", "load", "setting", "word_loss", "__version__")  # besides the classes


def __getattr__(name: str) -> Any:
    """`main`, `fit`, `load` and all else that ratt.py offers, imported on first use."""
    if name in _OFFERED or name[0].isupper():
        import ratt

        return getattr(ratt, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
