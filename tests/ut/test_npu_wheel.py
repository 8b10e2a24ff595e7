"""Our calls against the real torch-npu wheel. It is only read: without CANN, installing it breaks `import torch`."""

import re
import zipfile
from contextlib import closing

import pytest
import torch
import yaml

from mindrl.config.schema import Parallel
from patches import Switches
from tests.support import ai_cores, runs, torch_npu_double
from tests.support.device_doubles import DoubleNpu
from tests.support.forked_cluster import ForkedGroup
from tests.support.npu_schemas import self_test_through
from tests.support.wheels import wheel_path

SOURCE = "".join(path.read_text() for path in (runs.ROOT / "patches").rglob("*.py"))


@pytest.fixture(scope="module", params=["2.10.0.post4", "2.13.0"])
def wheel(request):
    with zipfile.ZipFile(wheel_path("torch-npu", request.param)) as archive:
        yield lambda name: archive.read(f"torch_npu/{name}").decode()


def test_every_call_binds_to_the_wheels_schema(wheel):
    called = set(re.findall(r"torch_npu\.(npu_\w+)\(", SOURCE))
    declared = wheel("csrc/aten/npu_native_functions_by_codegen.yaml")
    schemas = [re.search(rf"func: ({name}\(.*)", declared)[1] for name in called]
    with closing(ForkedGroup(2, Parallel(tp=2), DoubleNpu(Switches(use_mc2=True)))) as ranks:
        findings, calls, refusal = ranks.run(self_test_through, schemas)[0]
    assert [finding for finding in findings if finding.status != "ok"] == []
    assert set(calls) == called == set(torch_npu_double.OPERATORS) and "eps" in refusal


def test_the_table_of_operators_agrees_with_the_wheel_on_what_falls_to_the_host(wheel):
    """An operator does, unless torch-npu has a kernel for it or torch makes it of other operators."""
    entries = [
        entry["func"] if isinstance(entry, dict) else entry
        for name in ("npu_native_functions", "npu_native_functions_by_codegen")
        for entry in yaml.load(wheel(f"csrc/aten/{name}.yaml"), yaml.CSafeLoader)["supported"]
    ]
    with_kernel = {re.match(r"\w+", entry)[0].removesuffix("_") for entry in entries}

    def falls(name):
        packet = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"{name}_")
        operator = getattr(packet, packet.overloads()[0]).name()
        # A structured operator's functional form only calls its `out` form.
        keys = ["CompositeExplicitAutograd"] + ["CompositeExplicitAutogradNonFunctional"] * name.endswith("_backward")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        return name not in with_kernel and not any(has_kernel(operator, key) for key in keys)

    assert [name for name in ai_cores.ON_AI_CORES if falls(name)] == []
    assert [name for name in ai_cores.ON_THE_HOST if not falls(name)] == []


def test_the_wheel_has_the_rest_of_what_we_use(wheel):
    exported = re.search(r"__all__ = \[(.*?)\]", wheel("npu/__init__.py"), re.DOTALL)[1]
    ours = set(re.findall(r"\bapi\.(\w+)", SOURCE)) - {"get_device_capability"}
    megatrons = {"manual_seed", "Stream", "Event", "stream", "current_stream", "default_stream", "empty_cache"}
    assert len(ours) > 9 and ours | megatrons <= set(re.findall(r"\w+", exported))
    assert DoubleNpu.graph_class in exported
    assert re.search(r"(?s)class graph\b.*?def __init__\([^)]*capture_error_mode", wheel("npu/graphs.py"))
    assert "def set_compile_mode(jit_compile" in wheel("npu/npu_config.py")
    assert all(name in wheel("profiler/__init__.py") for name in re.findall(r"self\.profiler\.(\w+)", SOURCE))
    assert re.search(r"get_hccl_comm_name\(\w*rank\w*\)", wheel("_op_plugin_docs.py"))
    assert "func: _fused_adamw_(" in wheel("csrc/aten/npu_native_functions_by_codegen.yaml")
