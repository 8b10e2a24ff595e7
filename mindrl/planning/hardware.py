"""The devices that a plan is made for."""

import math
import re
from typing import NamedTuple

import psutil

from mindrl.config.schema import Recipe
from mindrl.errors import InputError, nearest

GB = 10**9


class Hardware(NamedTuple):
    name: str
    kind: str
    memory: int
    per_node: int

    @property
    def on_cpu(self) -> bool:
        return self.kind == "cpu"


# Nominal sizes, read as decimal. The real memory is about 7% more, which is left to the runtime and its buffers.
# An A3 node has 8 chips of two dies, and each die is a device.
A3 = Hardware("Ascend A3", "npu", 64 * GB, 16)
_NAMED = {
    "a2": Hardware("Ascend A2", "npu", 64 * GB, 8),
    "a3": A3,
    "h100": Hardware("H100", "cuda", 80 * GB, 8),
    "h200": Hardware("H200", "cuda", 141 * GB, 8),
}


def _usual_name(recipe: Recipe) -> str:
    # As MindSpeed names its recipes: grpo_qwen25_7b_A3, dapo_qwen25_32b_A2_20k.
    atlas = [word for word in re.split(r"[-_.]", recipe.provenance.name.lower()) if word in ("a2", "a3")]
    if atlas and recipe.cluster.device in ("auto", "npu"):
        return atlas[-1]
    if recipe.cluster.device != "auto":
        return {"cpu": "cpu", "npu": "a2"}.get(recipe.cluster.device, "h100")
    return recipe.provenance.hardware or ("cpu" if recipe.cluster.devices == 1 else "h100")


def choose_hardware(recipe: Recipe, name: str | None = None) -> Hardware:
    """`name` is one of the named devices, `cpu`, or a size in GB."""
    name = str(name or recipe.cluster.hardware or _usual_name(recipe)).lower().removeprefix("ascend").strip("-_ ")
    if name == "cpu":
        return Hardware("this machine's CPU", "cpu", psutil.virtual_memory().total, 2**16)
    if name in _NAMED:
        return _NAMED[name]
    try:
        size = float(name.removesuffix("gb"))
    except ValueError:
        size = math.nan
    if not 0 < size < math.inf:
        raise InputError(f"unknown device {name!r}; {nearest(name, [*_NAMED, 'cpu'])} (or give a size in GB)")
    usual = _NAMED.get(_usual_name(recipe), _NAMED["h100"])
    kind = usual.kind if recipe.cluster.device == "auto" else recipe.cluster.device
    return Hardware("a device", kind, int(size * GB), usual.per_node)
