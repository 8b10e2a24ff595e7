"""The devices that a plan is made for."""

import math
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
_NAMED = {
    "a2": Hardware("Ascend A2", "npu", 64 * GB, 8),
    "a3": Hardware("Ascend A3", "npu", 64 * GB, 16),
    "h100": Hardware("H100", "cuda", 80 * GB, 8),
    "h200": Hardware("H200", "cuda", 141 * GB, 8),
}


def _usual_name(recipe: Recipe) -> str:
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
