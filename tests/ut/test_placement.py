from types import SimpleNamespace

import psutil
import pytest

from mindrl import InputError, RunError
from mindrl.cluster import worker
from mindrl.cluster.ray_runtime import check_addresses, head_address, import_ray
from mindrl.config.placement import plan_pools, pool_problems
from mindrl.config.schema import Recipe

import_ray(loopback=True)
from mindrl.cluster.ray_placement import ascending, bundle_sizes  # noqa: E402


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


def test_device_ids_ascend_by_number_whatever_order_a_set_gives_them():
    assert ascending(["11", "6", "10", "8", "9", "7"]) == ["6", "7", "8", "9", "10", "11"]
    assert ascending(["MIG-1", "GPU-b2", "GPU-a9"]) == ["GPU-a9", "GPU-b2", "MIG-1"]


def test_a_head_whose_name_is_loopback_is_refused_unless_it_is_alone(monkeypatch):
    hosts = {"debian": "127.0.1.1", "other": "10.0.0.2", "localhost": "127.0.0.1", "127.0.0.1": "127.0.0.1"}
    monkeypatch.setattr("socket.gethostbyname", hosts.get)
    with pytest.raises(RunError, match=r"debian is 127\.0\.1\.1 on this node.*MASTER_ADDR"):
        head_address("debian", is_alone=False)
    assert {name: head_address(name, is_alone=name == "debian") for name in hosts} == hosts


def test_a_cluster_with_one_node_on_loopback_is_refused():
    for hosts in (["127.0.0.1"] * 2, ["10.0.0.1", "10.0.0.2"]):
        check_addresses(hosts)
    with pytest.raises(RunError, match=r"loopback address 127\.0\.1\.1"):
        check_addresses(["10.0.0.2", "127.0.1.1"])


def test_gloo_is_given_the_interface_that_reaches_the_other_ranks(monkeypatch):
    held = {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "bond0": ["fe80::1", "10.0.0.5"]}
    addresses = {name: [SimpleNamespace(address=one) for one in own] for name, own in held.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(worker, "_own_address", lambda rendezvous: "10.0.0.5")
    monkeypatch.setattr("os.environ", {})
    worker._keep_to_one_network(("10.0.0.4", 1), "HCCL_SOCKET_IFNAME")
    assert worker.os.environ == {"GLOO_SOCKET_IFNAME": "bond0", "VLLM_HOST_IP": "10.0.0.5"}
