from patches.devices.device import Device


class XpuDevice(Device):
    """Intel GPUs, with the portable operators."""

    name = "xpu"
    backend = "xccl"
    ray_resource = "GPU"
    visible_devices_variable = "ZE_AFFINITY_MASK"
    interface_variable = "CCL_KVS_IFACE"
    lacks = frozenset({"average", "uneven_all_gather", "float64"})
