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
    return [patch for patch in PATCHES if patch.devices.include(device)]


class _LaterImports:
    def __init__(self, device: Device, patches: list[Patch]) -> None:
        self.device, self.patches = device, patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("megatron.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                without_compile(module)
                for patch in self.patches if self in sys.meta_path else ():
                    patch.apply_to(name, self.device)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def apply_patches(device: Device) -> None:
    """All or nothing. Those of another device are undone first."""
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
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _LaterImports)]
    for patch in reversed(PATCHES):
        patch.undo()
