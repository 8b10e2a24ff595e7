"""Run in a process of their own, since Ray reads its environment once."""

import os

from mindrl.cluster.ray_runtime import prepare_private_ray, private_ray
from mindrl.config.placement import Pool
from mindrl.config.schema import Cluster, RoleConfig


def print_visible_npus(devices):
    """Ray's order of a bundle's ids; the order that its workers get; and how many devices they then count."""
    ray = prepare_private_ray()
    from mindrl.cluster.ray_placement import _describe, reserve
    from tests.support.device_doubles import DoubleNpu

    with private_ray(devices, "NPU"):
        slot = reserve(Pool(devices, {"actor": RoleConfig()}), Cluster(), "NPU")[1][0]
        asked = ray.remote(_describe).options(num_cpus=0, resources={"NPU": devices}, scheduling_strategy=slot.strategy)
        print(",".join(ray.get(asked.remote("NPU"))[2]))
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = ",".join(slot.device_ids)
    print(os.environ["ASCEND_RT_VISIBLE_DEVICES"], DoubleNpu().count(), sep="\n")
