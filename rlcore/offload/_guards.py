"""Torch reads an emptied storage through a null pointer.

So while it is away, its tensors get a class that refuses.

Views of a flat buffer lie all over Megatron's DDP and optimizers, so they are searched for, not
listed.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import types
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .._checks import subclasses
from ._storage import is_away

# What goes on working, since it neither reads the data nor hands it to something that will.
_METADATA = frozenset(
    (
        *(
            "size",
            "dim",
            "ndimension",
            "numel",
            "nelement",
            "element_size",
            "__len__",
            "stride",
            "storage_offset",
        ),
        *(
            "is_contiguous",
            "is_floating_point",
            "is_complex",
            "is_signed",
            "is_conj",
            "is_neg",
            "is_inference",
        ),
        *("get_device", "storage", "untyped_storage", "__dir__"),
        *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook"),
        *(
            "empty_like",
            "zeros_like",
            "ones_like",
            "full_like",
            "new_empty",
            "new_zeros",
            "new_ones",
            "new_full",
        ),
    )
)
_VIEW_ATTRIBUTES = frozenset(("T", "mT", "H", "mH", "real", "imag"))
_CODE = (type, types.ModuleType, types.FunctionType)

_guarded: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # by id


def guard_tensors(refusals: Mapping[UntypedStorage, str], owners: list[Any]) -> None:
    """Makes each tensor that views one of these storages raise that storage's refusal."""
    if not refusals:
        return
    with torch._C.DisableTorchFunction():
        views = _views(_reachable_tensors(owners), refusals)
        found = Counter(tensor.untyped_storage() for tensor in views.values())
        # A count that is higher means that the caller holds more views.
        if not all(_view_count(storage) == found[storage] for storage in refusals):
            views |= _views(_all_tensors(), refusals)
        for tensor in views.values():
            _guard(tensor, refusals[tensor.untyped_storage()])


def unguard_tensors() -> None:
    """Gives the tensors whose data is back their own classes again."""
    for tensor in list(_guarded.values()):
        _unguard_if_back(tensor)


def _views(tensors: Iterable[Tensor], storages: Mapping[UntypedStorage, str]) -> dict[int, Tensor]:
    """By id."""
    views = {}
    for tensor in tensors:
        # A sparse tensor, among others, has no storage.
        with contextlib.suppress(RuntimeError, ValueError):
            if tensor.untyped_storage() in storages:
                views[id(tensor)] = tensor
    return views


def _view_count(storage: UntypedStorage) -> int | None:
    """Torch counts one use for each tensor, and one for the Python storage."""
    count = getattr(torch._C, "_storage_Use_Count", None)
    return None if count is None else count(storage._cdata) - 1


def _reachable_tensors(owners: list[Any]) -> Iterator[Tensor]:
    """Does not go through code, from which everything else could be reached."""
    seen, pending = {}, list(owners)
    while pending:
        item = pending.pop()
        if id(item) in seen or issubclass(type(item), _CODE):
            continue
        seen[id(item)] = item
        if issubclass(type(item), Tensor):
            pending += [vars(item), item._base, item.grad if item.is_leaf else None]
            yield item
        else:
            pending += gc.get_referents(item)


def _all_tensors() -> list[Tensor]:
    """Except those that `gc.freeze` has hidden. Takes about 0.1 s once Megatron is imported."""
    kinds, objects = {Tensor, *subclasses(Tensor)}, gc.get_objects()
    return list(itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


def _guard(tensor: Tensor, refusal: str) -> None:
    if id(tensor) not in _guarded:
        _guarded[id(tensor)] = tensor
        tensor.__class__ = _offloaded_class(type(tensor), refusal)


def _unguard_if_back(tensor: Tensor) -> None:
    if not is_away(tensor.untyped_storage()):
        del _guarded[id(tensor)]
        tensor.__class__ = type(tensor).__bases__[0]


@functools.cache
def _offloaded_class(kind: type, refusal: str) -> type[Tensor]:
    def refuse(*_: Any) -> None:
        raise RuntimeError(refusal)

    members = {
        "__slots__": (),
        "__torch_function__": classmethod(_call_or_refuse),
        "refusal": refusal,
    }
    # The one method that does not ask __torch_function__ and gives a view.
    members["as_subclass"] = refuse
    return type(f"Offloaded{kind.__name__}", (kind,), members)


def _call_or_refuse(cls: Any, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = getattr(func, "__name__", "")
    attribute = (
        getattr(func.__self__, "__name__", "")
        if name in ("__get__", "__set__", "__delete__")
        else None
    )
    if name in ("__repr__", "__format__"):
        return f"offloaded tensor(size={tuple(args[0].shape)}, dtype={args[0].dtype})"
    names_its_type = name == "type" and len(args) == 1 and not kwargs
    if not (
        name in _METADATA
        or names_its_type
        or (attribute is not None and attribute not in _VIEW_ATTRIBUTES)
    ):
        raise RuntimeError(cls.refusal)
    with torch._C.DisableTorchFunctionSubclass():
        result = func(*args, **kwargs or {})
        if name == "__get__" and isinstance(result, Tensor) and is_away(result.untyped_storage()):
            _guard(result, cls.refusal)  # `.data` is a new tensor each time
        elif name == "__set__" and attribute == "data":
            _unguard_if_back(args[0])
    return result
