import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_ABSENT = object()


class PatchError(Exception):
    """A patch's target is not what the patch was written for."""


@dataclass
class Patch:
    # `module:attribute` or `module:Class.attribute`. `package.*:attribute` means each loaded module that has it.
    target: str
    # Receives the original, and returns what takes its place.
    replacement: Callable[[Any], Any]
    reason: str
    devices: tuple[str, ...]
    # The parameters that the original must have, where it is a Python function.
    parameters: tuple[str, ...] | None = None
    may_be_absent: bool = False
    _originals: list[tuple[Any, str, Any]] = field(default_factory=list)

    @property
    def applied(self) -> bool:
        return bool(self._originals)

    def _owners(self) -> tuple[list[Any], str]:
        module, _, path = self.target.partition(":")
        *parents, name = path.split(".")
        if module.endswith(".*"):
            loaded = [m for key, m in list(sys.modules.items()) if key.startswith(module[:-1])]
            return [m for m in loaded if name in vars(m)], name
        owner: Any = importlib.import_module(module)
        for parent in parents:
            owner = getattr(owner, parent)
        return [owner], name

    def apply(self) -> None:
        if self.applied:
            return
        owners, name = self._owners()
        for owner in owners:
            original: Any = getattr(owner, name, _ABSENT)
            if original is _ABSENT and not self.may_be_absent:
                raise PatchError(f"{self.target} does not exist; install megatron-core 0.16.1")
            if (
                self.parameters is not None
                and (found := tuple(inspect.signature(original).parameters)) != self.parameters
            ):
                raise PatchError(f"{self.target} takes {found}, not {self.parameters}; install megatron-core 0.16.1")
            self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
            setattr(owner, name, self.replacement(None if original is _ABSENT else original))

    def undo(self) -> None:
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
