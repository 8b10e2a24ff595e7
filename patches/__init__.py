"""Makes Megatron-Core run on each device. Importing this package changes nothing: `apply_patches` does."""

from patches.device import Device, DeviceError
from patches.megatron_import import import_megatron
from patches.megatron_patches import PATCHES, apply_patches, undo_patches
from patches.patch import Patch, PatchError
from patches.registry import get_device
from patches.segment_tree import SegmentTree

__all__ = [
    "PATCHES",
    "Device",
    "DeviceError",
    "Patch",
    "PatchError",
    "SegmentTree",
    "apply_patches",
    "get_device",
    "import_megatron",
    "undo_patches",
]
