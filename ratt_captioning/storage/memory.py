"""A strategy's `memory`, on its way into a file and back.

Checkpoints load with `weights_only=True`, which allows tensors, numbers, text and plain containers. numpy's values and
named tuples are stored as such plain values, under a key that says what they were.
"""

import sys
from collections import Counter, OrderedDict, namedtuple
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from base import UserError
from config import Method
from fast import Batch, Hardware, Shape
from models import Role
from ratt_captioning.methods.networks import Captions

_OURS = {kind.__name__: kind for kind in (Batch, Shape, Hardware, Role, Method, Captions)}
_NUMPY = "__numpy__"
_NAMED_TUPLE = "__named_tuple__"


def stored(value: Any, place: str = "memory") -> Any:
    """A copy that `torch.load` will accept. `place` names the value in a refusal."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {_NUMPY: torch.from_numpy(np.array(value)), "is_array": isinstance(value, np.ndarray)}
    if isinstance(value, str):
        return str(value)  # also for numpy's
    if value is None or type(value) in (bool, int, float, bytes, torch.Size, torch.dtype, torch.device):
        return value
    if isinstance(value, dict):
        items = {_stored_key(key, place): stored(item, f"{place}[{key!r}]") for key, item in value.items()}
        return type(value)(items) if type(value) in (Counter, OrderedDict) else items
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        kind = type(value)
        return {_NAMED_TUPLE: [kind.__module__, kind.__name__], "fields": stored(value._asdict(), place)}
    if isinstance(value, set):
        return {_stored_key(item, place) for item in value}
    if type(value) in (list, tuple):
        return type(value)(stored(item, f"{place}[{number}]") for number, item in enumerate(value))
    how = "keep tensors, arrays, numbers and text there, in dicts, lists, sets and tuples"
    raise UserError(f"the strategy's {place} is of the type {type(value).__name__}, which no checkpoint holds; {how}")


def _stored_key(key: Any, place: str) -> Any:
    """numpy's numbers and named tuples hash as Python's own do, so a key may become one of those."""
    if isinstance(key, tuple):
        return tuple(_stored_key(part, place) for part in key)
    return stored(key.item() if isinstance(key, np.generic) else key, f"key {key!r} in {place}")


def revived(saved: Any) -> Any:
    """The inverse of `stored`."""
    if isinstance(saved, dict) and _NUMPY in saved:
        array = saved[_NUMPY].cpu().numpy()
        return array if saved["is_array"] else array[()]
    if isinstance(saved, dict) and _NAMED_TUPLE in saved:
        return _named_tuple(saved[_NAMED_TUPLE][1], revived(saved["fields"]), saved[_NAMED_TUPLE][0])
    if isinstance(saved, dict):
        return type(saved)({key: revived(item) for key, item in saved.items()})
    return type(saved)(map(revived, saved)) if type(saved) in (list, tuple) else saved


def _named_tuple(name: str, fields: dict[str, Any], module: str) -> Any:
    """Of the class itself if the program has it, and otherwise of one with the same fields. Nothing is imported.

    Ours have moved between versions, and lie elsewhere when installed, so they are known by name.
    """
    kind: Any = getattr(sys.modules.get(module), name, None) or _OURS.get(name)
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        with suppress(TypeError):  # it has other fields now
            return kind(**fields)
    return namedtuple(name, tuple(fields))(**fields)
