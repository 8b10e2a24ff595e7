"""Putting the patches in force, also in the modules of Megatron that are imported afterwards."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from patches.devices.device import Device
from patches.mcore.device_patches import DEVICE_PATCHES
from patches.mcore.importing import import_megatron, without_compile
from patches.mcore.kernel_patches import KERNEL_PATCHES
from patches.mcore.patch import Patch

PATCHES = (*DEVICE_PATCHES, *KERNEL_PATCHES)


def patches_for(device: Device) -> list[Patch]:
    """The patches that this device needs, in the order in which they are applied."""
    return [patch for patch in PATCHES if patch.devices.include(device)]


class _LaterImports:
    """An import hook that patches each module of Megatron as it is imported."""

    def __init__(self, device: Device, patches: list[Patch]) -> None:
        self.device, self.patches = device, patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("megatron.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                without_compile(module)
                if self in sys.meta_path:  # the patches may have been undone since the module was found
                    for patch in self.patches:
                        patch.apply_to(name, self.device)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def apply_patches(device: Device) -> None:
    """Import Megatron-Core and patch it for the device. Any earlier patches are undone first.

    If one patch fails, all are undone.
    """
    undo_patches()
    import_megatron()
    patches = patches_for(device)
    try:
        for patch in patches:
            patch.apply(device)
    except Exception:
        undo_patches()
        raise
    sys.meta_path.insert(0, _LaterImports(device, patches))


def undo_patches() -> None:
    """Put back everything that `apply_patches` replaced, and stop patching later imports."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _LaterImports)]
    for patch in reversed(PATCHES):
        patch.undo()
