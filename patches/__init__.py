"""Makes Megatron-Core run on each device. Importing this package changes nothing: `use_device` does.

Each name is imported when it is first used, so that `patches.devices.traits` can be read without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from patches.devices.device import Device
    from patches.devices.registry import get_device
    from patches.errors import DeviceError, PatchError
    from patches.mcore.applying import PATCHES, apply_patches, undo_patches
    from patches.mcore.importing import import_megatron
    from patches.mcore.patch import Patch
    from patches.operators.angles import Angles
    from patches.operators.kernel import Kernel, Switches
    from patches.operators.segment_tree import SegmentTree
    from patches.plugin import use_device

__all__ = [
    "PATCHES",
    "Angles",
    "Device",
    "DeviceError",
    "Kernel",
    "Patch",
    "PatchError",
    "SegmentTree",
    "Switches",
    "apply_patches",
    "get_device",
    "import_megatron",
    "undo_patches",
    "use_device",
]
_MODULES = {
    "PATCHES": "mcore.applying",
    "Angles": "operators.angles",
    "Device": "devices.device",
    "DeviceError": "errors",
    "Kernel": "operators.kernel",
    "Patch": "mcore.patch",
    "PatchError": "errors",
    "SegmentTree": "operators.segment_tree",
    "Switches": "operators.kernel",
    "apply_patches": "mcore.applying",
    "get_device": "devices.registry",
    "import_megatron": "mcore.importing",
    "undo_patches": "mcore.applying",
    "use_device": "plugin",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or mypy would take any misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'patches' has no attribute {name!r}")
        return getattr(importlib.import_module(f"patches.{_MODULES[name]}"), name)
