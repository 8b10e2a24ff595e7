"""`Patch`: one monkey-patch, which checks its target first and can be undone."""

import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, NamedTuple

from patches.devices.device import Device
from patches.errors import PatchError

WORKING_VERSIONS = "0.16.1 to 0.21"
_ABSENT = object()


class Devices(NamedTuple):
    """The devices that a patch is for: in words, and as a test of a device."""

    text: str
    include: Callable[[Device], object]


EVERY_DEVICE = Devices("every device", lambda device: True)


@dataclass
class Patch:
    """The replacement of one attribute of Megatron-Core or torch, with its reason and the devices that need it."""

    # `module:attribute` or `module:Class.attribute`. `package.*:attribute` means each loaded module that has it.
    target: str
    # Receives the original and the device, and returns what takes the original's place.
    replacement: Callable[[Any, Device], Any]
    reason: str
    devices: Devices = EVERY_DEVICE
    # Where the original is a Python function: the parameters that it must have, and those that only some releases have.
    parameters: str | None = None
    optional: str = ""
    may_be_absent: bool = False
    # (owner, attribute, what the owner itself had there), for `undo`.
    _originals: list[tuple[Any, str, Any]] = field(default_factory=list)
    # (original, replacement) by the original's id, so that all modules that imported it share one replacement.
    _replacements: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    @property
    def applied(self) -> bool:
        return bool(self._originals)

    def _error(self, problem: str) -> PatchError:
        return PatchError(
            f"the patch of {self.target} does not fit megatron-core {version('megatron-core')}: {problem}. "
            f"It works with {WORKING_VERSIONS}"
        )

    def _check(self, original: Any) -> None:
        if original is _ABSENT and not self.may_be_absent:
            raise self._error("there is no such target")
        if self.parameters is not None and original is not _ABSENT:
            found = list(inspect.signature(original).parameters)
            expected = self.parameters.split()
            if [name for name in found if name not in self.optional.split()] != expected:
                raise self._error(f"it takes ({', '.join(found)}), not ({', '.join(expected)})")

    def _replace(self, owner: Any, name: str, device: Device) -> None:
        original = getattr(owner, name, _ABSENT)
        if any(original is made for _, made in self._replacements.values()):
            return  # imported from a module that is patched already
        if id(original) not in self._replacements:
            self._check(original)
            made = self.replacement(None if original is _ABSENT else original, device)
            self._replacements[id(original)] = original, made
        self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, self._replacements[id(original)][1])

    def apply_to(self, module_name: str, device: Device) -> None:
        """Patch one module, if the target is a pattern that covers it."""
        pattern, _, name = self.target.partition(":")
        module = sys.modules.get(module_name)
        is_covered = pattern.endswith(".*") and module_name.startswith(pattern[:-1])
        if is_covered and name in getattr(module, "__dict__", ()):
            self._replace(module, name, device)

    def apply(self, device: Device) -> None:
        """Replace the target. Raises `PatchError` if it is missing, or has other parameters than expected."""
        module, _, path = self.target.partition(":")
        if module.endswith(".*"):
            for name in list(sys.modules):
                self.apply_to(name, device)
            if not self.applied:
                self._check(_ABSENT)
            return
        *parents, name = path.split(".")
        try:
            owner: Any = importlib.import_module(module)
            for parent in parents:
                owner = getattr(owner, parent)
        except (ModuleNotFoundError, AttributeError) as error:
            raise self._error(str(error)) from None
        self._replace(owner, name, device)

    def undo(self) -> None:
        """Put back everything that this patch replaced."""
        self._replacements.clear()
        while self._originals:
            owner, name, original = self._originals.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
