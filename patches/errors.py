"""The errors that this package raises."""


class DeviceError(Exception):
    """The device cannot be used, or cannot do what was asked of it."""


class PatchError(DeviceError):
    """A patch's target is not what the patch was written for."""
