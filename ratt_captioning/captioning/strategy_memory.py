"""A strategy's `memory`, on its way into a file and back.

Checkpoints load with `weights_only=True`, which allows tensors, numbers, text and plain containers. numpy's values and
named tuples are stored as such plain values, under a key that says what they were.
"""

import sys
from collections import Counter, OrderedDict, namedtuple
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratt_captioning.errors import UserError
from ratt_captioning.storage.older import module_now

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
    raise UserError(
        f"the strategy's {place} is of the type {type(value).__name__}, which a checkpoint cannot hold; "
        "keep tensors, arrays, numbers and text there, in dicts, lists, sets and tuples"
    )


def _stored_key(key: Any, place: str) -> Any:
    """numpy's numbers and named tuples hash as Python's own do, so a key may become one of those."""
    if isinstance(key, tuple):
        return tuple(_stored_key(part, place) for part in key)
    return stored(key.item() if isinstance(key, np.generic) else key, f"key {key!r} in {place}")


def refilled(now: Any, saved: Any) -> Any:
    """What was `stored`, in the tensors and containers of `now` where they fit: a strategy may hold on to those."""
    if isinstance(saved, Tensor):
        fits = isinstance(now, Tensor) and (now.shape, now.dtype) == (saved.shape, saved.dtype)
        if not fits:
            return saved.clone()
        now.detach().copy_(saved)
        return now
    if isinstance(saved, dict) and _NUMPY in saved:
        array = saved[_NUMPY].cpu().numpy().copy()
        if isinstance(now, np.ndarray) and (now.shape, now.dtype) == (array.shape, array.dtype):
            now[...] = array
            return now
        return array if saved["is_array"] else array[()]
    if isinstance(saved, dict) and _NAMED_TUPLE in saved:
        fields = refilled(None, saved["fields"])
        module, name = saved[_NAMED_TUPLE]
        return _named_tuple(module, name, tuple(fields))(**fields)
    if isinstance(saved, dict):
        now = now if isinstance(now, dict) else type(saved)()
        items = {key: refilled(now.get(key), value) for key, value in saved.items()}
        now.clear()
        now.update(items)
        return now
    if isinstance(saved, list):
        now = now if isinstance(now, list) else []
        now[:] = [refilled(now[place] if place < len(now) else None, item) for place, item in enumerate(saved)]
        return now
    if type(saved) is tuple:
        return tuple(refilled(list(now) if isinstance(now, tuple) else None, list(saved)))
    return set(saved) if isinstance(saved, set) else saved


def _named_tuple(module: str, name: str, fields: tuple[str, ...]) -> Any:
    """The class itself if the program has it, and otherwise one with the same fields. Nothing is imported."""
    kind = getattr(sys.modules.get(module), name, None) or getattr(sys.modules.get(module_now(module)), name, None)
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        optional = getattr(kind, "_field_defaults", {})  # a later version may have added such fields
        if set(kind._fields) - set(optional) <= set(fields) <= set(kind._fields):
            return kind
    return namedtuple(name, fields)
