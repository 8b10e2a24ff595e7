"""The patch layer under other people's scripts."""

import importlib.util
import os
import subprocess
import sys
from contextlib import closing

import pytest

import mindrl
from tests.support import device_doubles, own_script, runs
from tests.support.forked_cluster import ForkedGroup

HAS_TRAINING = importlib.util.find_spec("megatron.training")
SCRIPT = """
import mindrl
from megatron.training import arguments, pretrain

mindrl.add_stages_to_megatron()

def own_flags(parser):
    parser.add_argument("--own-flag")
    return parser

if hasattr(arguments, "parse_and_validate_args"):
    arguments.parse_and_validate_args(own_flags)
else:
    pretrain(None, None, None, None, extra_args_provider=own_flags)
raise SystemExit("pretraining would begin")
"""


def test_one_call_gives_a_script_the_device_its_kernels_and_averages(tmp_path):
    plugins = device_doubles.install_as_plugins(tmp_path)

    def step(name, switches, average, half=False):
        meeting = f"{tmp_path}/{name}{average}{half}"
        with closing(ForkedGroup(2, None)) as ranks:
            own = [(rank, meeting, plugins, name, switches, average, half) for rank in range(2)]
            return ranks.submit(None, own_script.train_a_step, own).result()[0]

    off = dict.fromkeys(("use_fused_swiglu", "use_fused_rotary_pos_emb", "use_flash_attn", "use_fused_rmsnorm"), False)
    *expected, kernels = step("npu", off, average=False)  # Megatron's own attention, rotation and SwiGLU
    assert not kernels
    *found, kernels = step("npu", {}, average=True)
    assert found == pytest.approx(expected, rel=1e-5) and kernels == {"rms_norm", "swiglu", "rotate", "tree_attention"}
    assert step("cpu", {}, average=True)[:2] == pytest.approx(expected, rel=1e-5)
    assert step("npu", {}, average=True, half=True)[:2] == pytest.approx(expected, rel=0.03)


@pytest.mark.skipif(HAS_TRAINING, reason="this release has megatron.training")
def test_the_hook_says_which_releases_it_needs():
    with pytest.raises(mindrl.InputError, match=r"0\.17 or newer"):
        mindrl.add_stages_to_megatron()


def pretrain_script(folder, *flags, **environment):
    (folder / "pretrain.py").write_text(SCRIPT)
    command = [sys.executable, folder / "pretrain.py", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder, env={**os.environ, **environment})


@pytest.mark.skipif(not HAS_TRAINING, reason="needs megatron.training; see shell_scripts/test_newest_megatron.sh")
@pytest.mark.parametrize("stage", ["ray_grpo", "ray_ppo"])
def test_a_pretraining_script_hands_a_stage_over(tmp_path, tiny, stage):
    flags = ["--stage", stage, "--load", tiny(), "--save", "${run}", "--train-iters=2", "--global-batch-size", 3]
    flags += [
        "--lr",
        1e-3,
        "--seed",
        0,
        "--lr-decay-style",
        "constant",
        "--weight-decay",
        0,
        "--data-path",
        "builtin:sums",
    ]
    keys = ["rollout.samples_per_prompt=4", "rollout.max_new_tokens=8", f"reward.verifiers=[{runs.REWARDS}:digits]"]
    keys += ["cluster.device=cpu", "cluster.cpu_gemm=default"]
    result = pretrain_script(tmp_path, *flags, "--micro-batch-size", 1, "--rl", *keys)
    assert result.returncode == 0 and "micro_batch_size has no effect" in result.stderr, result.stderr
    critic = {"critic.optimizer.lr": 1e-3} if stage == "ray_ppo" else {}
    same = runs.sampling_settings(tiny()), {"stage": stage, "cluster.cpu_gemm": "default", **critic}
    runs.assert_same_results(tmp_path / "${run}", runs.train(tmp_path / "direct", *same))


@pytest.mark.skipif(not HAS_TRAINING, reason="needs megatron.training; see shell_scripts/test_newest_megatron.sh")
@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        (["--own-flag", "1"], {}, "own_flag: mindrl does not know this key"),
        ([], {"WORLD_SIZE": "2"}, "run one process"),
    ],
)
def test_a_pretraining_script_is_refused_what_a_stage_cannot_honour(tmp_path, flags, environment, message):
    result = pretrain_script(tmp_path, "--stage", "ray_grpo", "--load", "none", *flags, **environment)
    assert result.returncode == 2 and message in result.stderr, result.stderr
