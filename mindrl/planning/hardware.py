"""The devices that a plan is made for."""

import math
import re
from typing import NamedTuple

import psutil

from mindrl.config.schema import Recipe
from mindrl.errors import InputError, nearest
from patches.devices.traits import Traits, traits_of

GB = 10**9


class Hardware(NamedTuple):
    """A model of device: its name in messages, its kind as in `cluster.device`, its bytes, and its count in a node."""

    name: str
    kind: str
    memory: int
    per_node: int

    @property
    def traits(self) -> Traits:
        return traits_of(self.kind)

    @property
    def on_cpu(self) -> bool:
        return self.traits.is_host


# Nominal sizes, read as decimal. The real memory is about 7% more, which is left to the runtime and its buffers.
# An A3 node has 8 chips of two dies, and each die is a device.
A3 = Hardware("Ascend A3", "npu", 64 * GB, 16)
_NAMED = {
    "a2": Hardware("Ascend A2", "npu", 64 * GB, 8),
    "a3": A3,
    "h100": Hardware("H100", "cuda", 80 * GB, 8),
    "h200": Hardware("H200", "cuda", 141 * GB, 8),
}


# The name under which this machine's own processor and memory are planned for.
THIS_MACHINE = "cpu"


def _usual_name(recipe: Recipe) -> str:
    """The hardware for a recipe that names none."""
    device = recipe.cluster.device
    if traits_of(device).is_host:
        return THIS_MACHINE
    fitting = [name for name, hardware in _NAMED.items() if device in ("auto", hardware.kind)]
    # As MindSpeed names its recipes: grpo_qwen25_7b_A3, dapo_qwen25_32b_A2_20k.
    words = re.split(r"[-_.]", recipe.provenance.name.lower())
    if atlas := [word for word in words if word in ("a2", "a3") and word in fitting]:
        return atlas[-1]
    if device != "auto":
        return fitting[0] if fitting else "h100"
    return recipe.provenance.hardware or (THIS_MACHINE if recipe.cluster.devices == 1 else "h100")


def choose_hardware(recipe: Recipe, name: str | None = None) -> Hardware:
    """The hardware to plan for: `name`, or else `cluster.hardware`, or else the usual one for such a recipe.

    A name is one of the named devices, `cpu`, or a size in GB.
    """
    name = str(name or recipe.cluster.hardware or _usual_name(recipe)).lower().removeprefix("ascend").strip("-_ ")
    if name == THIS_MACHINE:
        return Hardware("this machine's CPU", "cpu", psutil.virtual_memory().total, 2**16)
    if name in _NAMED:
        return _NAMED[name]
    try:
        size = float(name.removesuffix("gb"))
    except ValueError:
        size = math.nan
    if not 0 < size < math.inf:
        raise InputError(f"unknown device {name!r}; {nearest(name, [*_NAMED, THIS_MACHINE])} (or give a size in GB)")
    usual = _NAMED.get(_usual_name(recipe), _NAMED["h100"])
    kind = usual.kind if recipe.cluster.device == "auto" else recipe.cluster.device
    return Hardware("a device", kind, int(size * GB), usual.per_node)
