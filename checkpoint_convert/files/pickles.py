"""Unpickling that cannot run code: a name that is not allowed becomes an inert record."""

import pickle
from collections import OrderedDict
from typing import Any

import torch


class Inert:
    """Stands for any class or function, and only remembers what it was given."""

    # The name that it stands for, for messages.
    origin = "an unknown object"
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **ignored: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def _ignore(self, *arguments: Any) -> None:
        pass

    __setitem__ = append = extend = add = _ignore


class InertUnpickler(pickle.Unpickler):
    """Builds plain containers and torch dtypes, and an `Inert` for every other class or function."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("collections", "defaultdict"):
            return lambda *factory: {}
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        # A class of its own, since a pickle may set attributes on what it is handed.
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})
