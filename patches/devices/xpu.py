"""Intel GPUs as a device."""

from patches.devices.device import Device


class XpuDevice(Device):
    """An Intel GPU, with XCCL and the portable operators."""

    name = "xpu"
    backend = "xccl"
    ray_resource = "GPU"
    visible_devices_variable = "ZE_AFFINITY_MASK"
    interface_variable = "CCL_KVS_IFACE"
    lacks = frozenset({"average", "uneven_all_gather", "float64"})
