import pytest

from mindrl import InputError
from mindrl.cluster.ray_runtime import import_ray
from mindrl.config.placement import plan_pools, pool_problems
from mindrl.config.schema import Recipe

import_ray(loopback=True)
from mindrl.cluster.ray_placement import bundle_sizes  # noqa: E402


def planned(visible, **sections):
    recipe = Recipe.model_validate({"model": {"path": "m"}, "algorithm": {"kl_coef": 0.1}, **sections})
    return recipe, plan_pools(recipe, recipe.roles(), visible)


@pytest.mark.parametrize(
    ("devices", "parallel"),
    [(256, {"tp": 4, "pp": 8, "ep": 32, "layers": "7,7,8,8,8,8,8,7"}), (32, {"tp": 8, "cp": 4})],
    ids=["deepseek-v3", "qwen3-32b-128k"],
)
def test_large_layouts_fit_their_devices(devices, parallel):
    recipe, pools = planned(devices, actor={"parallel": parallel})
    assert pool_problems(recipe, pools, devices) == [] and list(pools[0].roles) == ["actor", "reference"]
    assert bundle_sizes(pools[0], recipe.cluster, "GPU", [{"GPU": 8}] * 32 + [{"CPU": 4}]) == [8] * (devices // 8)


def test_a_tp_group_never_spans_nodes():
    recipe, pools = planned(12, actor={"parallel": {"tp": 4}})
    assert bundle_sizes(pools[0], recipe.cluster, "GPU", [{"GPU": 6}] * 3) == [4, 4, 4]
    with pytest.raises(InputError, match="4 ranks must share a node"):
        bundle_sizes(pools[0], recipe.cluster, "GPU", [{"GPU": 2}] * 6)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"reference": {"devices": 8}}, "no device for the actor"),
        ({"cluster": {"devices": 9}}, "8 are visible"),
        ({"reference": {"devices": 2}, "actor": {"parallel": {"tp": 4}}}, "does not divide its 6 device(s)"),
        ({"actor": {"parallel": {"pp": 2, "ep": 8}}}, "4 device(s) of a pipeline stage"),
        ({"actor": {"parallel": {"tp": 4}}, "cluster": {"devices_per_node": 2}}, "devices_per_node"),
    ],
)
def test_pools_that_do_not_fit(sections, message):
    assert message in pool_problems(*planned(8, **sections), 8)[0]
