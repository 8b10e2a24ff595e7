"""What we use of vLLM, against the sources of vllm-ascend 0.23 and of the vLLM release that it needs."""

import ast
import zipfile

import pytest

from checkpoint_convert.model_config import read_model_config
from mindrl.config.schema import Role, Rollout
from mindrl.rollout.vllm.options import vllm_environment, vllm_options
from mindrl.training.spec import EngineSpec
from tests.support import runs
from tests.support.wheels import wheel_path

pytestmark = pytest.mark.slow  # the wheels are 300 MB
OURS = ast.parse((runs.ROOT / "mindrl/rollout/vllm/sampler.py").read_text())


@pytest.fixture(scope="module")
def source():
    wheels = {name.replace("-", "_"): zipfile.ZipFile(wheel_path(name, "0.23.0")) for name in ("vllm", "vllm-ascend")}
    return lambda file: wheels[file.partition("/")[0]].read(file).decode()


def members(text, name):
    """A class's fields, and its methods with their parameters."""
    (found,) = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ClassDef) and node.name == name]
    fields = {node.target.id: None for node in found.body if isinstance(node, ast.AnnAssign)}
    return fields | {n.name: {a.arg for a in n.args.args} for n in found.body if isinstance(n, ast.FunctionDef)}


def calls_of(prefix):
    calls = [
        node for node in ast.walk(OURS) if isinstance(node, ast.Call) and ast.unparse(node.func).startswith(prefix)
    ]
    assert calls
    return [(ast.unparse(call.func).removeprefix(prefix), {word.arg for word in call.keywords}) for call in calls]


def test_our_options_and_calls_exist_in_that_vllm(source, tiny):
    spec = EngineSpec(Role(), read_model_config(tiny()), None, "bfloat16", False, 1.0, rollout=Rollout(max_model_len=9))
    assert vllm_options(spec, "", "npu").keys() <= members(source("vllm/engine/arg_utils.py"), "EngineArgs").keys()
    ((_, keywords),) = calls_of("SamplingParams")
    assert keywords <= members(source("vllm/sampling_params.py"), "SamplingParams").keys()
    assert {"routed_experts", "finish_reason"} <= members(source("vllm/outputs.py"), "CompletionOutput").keys()
    for prefix, file, name in (
        ("self.engine.", "vllm/v1/engine/llm_engine.py", "LLMEngine"),
        ("self.runner.", "vllm/v1/worker/gpu_model_runner.py", "GPUModelRunner"),
    ):
        methods = members(source(file), name)
        assert all(keywords <= methods[method] for method, keywords in calls_of(prefix))


def test_vllm_ascend_keeps_what_we_rely_on(source):
    runner, worker = source("vllm_ascend/worker/model_runner_v1.py"), source("vllm_ascend/worker/worker.py")
    assert "class NPUModelRunner(GPUModelRunner)" in runner and "reload_weights" not in members(
        runner, "NPUModelRunner"
    )
    assert "self.model.compute_logits(" in runner and "self.model_runner = NPUModelRunner(" in worker
    assert "weight_nz_mode" in source("vllm_ascend/ascend_config.py") and "setattr(parent_module" in worker
    switches = [name for name in vllm_environment(Role().parallel, 0, 0) if "ASCEND" in name]
    assert switches and all(name in source("vllm_ascend/envs.py") for name in switches)
