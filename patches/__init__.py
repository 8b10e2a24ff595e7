"""Makes Megatron-Core run on each device. Importing this package changes nothing: `use_device` does."""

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
