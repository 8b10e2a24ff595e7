"""`mindrl doctor RECIPE`: it passes what is right, and names what has been planted."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from checkpoint_convert import model_files
from mindrl.cli import main
from mindrl.cluster import connect
from mindrl.config.loading import find_recipe, load_recipe
from mindrl.doctor import recipe as doctor_recipe
from mindrl.doctor.comparison import token_error
from mindrl.doctor.cutting import Cut
from mindrl.doctor.layouts import sizes_of
from mindrl.doctor.reference import Reference
from mindrl.doctor.sketches import sketch
from mindrl.planning.checks import all_problems
from mindrl.planning.shapes import Shapes
from mindrl.roles import Role
from mindrl.training import held_state
from patches.operators import cpu_pointwise
from tests.support import device_doubles, other_models, planted_faults, runs, tiny_models, vllm_double
from tests.support.forked_cluster import ForkedCluster

PARTS = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
SHORT = {"data.max_prompt_tokens": 40, "rollout.max_sequences": 8, "cluster.devices": 1}
LIBRARY = sorted(path.stem for path in (runs.ROOT / "mindrl/recipes/library").glob("*.yaml"))


class Verdict(NamedTuple):
    code: int
    text: str
    report: Path

    def rows(self, status):
        """By name, the rest of each row."""
        return dict(re.findall(rf"^  {status} +(\S+(?: \S+)*) *(.*)$", self.text, re.MULTILINE))

    @property
    def faults(self):
        return self.text.partition("\nFaults\n")[2]

    @property
    def untested(self):
        return self.text.partition("\nNot tested\n")[2].partition("\n\n")[0]


@pytest.fixture
def doctor(tmp_path, capsys):
    def examine(model, *settings, flags=()):
        capsys.readouterr()
        arguments = runs.as_arguments(tmp_path / "run", runs.sampling_settings(model), SHORT, *settings)
        code, text = main(["doctor", *flags, *arguments]), capsys.readouterr().out
        assert "To report a bug, attach" in text, text
        report = Path(text.split()[-1])
        return Verdict(code, report.read_text().partition("===== Machine")[0], report)

    return examine


@pytest.fixture
def doubles(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(planted_faults.install_as_plugins(device_doubles.install_as_plugins(tmp_path)))
    monkeypatch.setattr(connect, "_cluster", lambda recipe, device, pools: ForkedCluster(device))


def assert_right(verdict):
    assert verdict.code == 0 and not verdict.rows("FAIL"), verdict.text


def test_a_right_recipe_passes_and_leaves_a_report_with_no_secret(doctor, tiny, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-secret-of-some-length")
    settings = {"algorithm": {"entropy_coef": 0.1, "kl_coef": 0.1}, "rollout.temperature": 0.7}
    verdict = doctor(tiny("deepseek_v3"), settings, flags=["--dtype", "bfloat16"])
    assert_right(verdict)
    assert "2 of 4 layers of deepseek_v3, in bfloat16 on 1 cpu" in verdict.text
    rows = verdict.rows("ok")
    # Forward, backward and weights; and in the layer of experts, the routes.
    measured = {name: len(re.findall(r"\d\.\de-\d\d \(|0\.0e\+00 \(", rest)) for name, rest in rows.items()}
    expected = {f"model.layers.{layer}.{part}": 3 for layer in (0, 1) for part in PARTS}
    assert measured.items() >= {**expected, "model.layers.1.mlp": 4, "model.norm": 3, "lm_head": 3}.items()
    assert float(rows["model.layers.0.self_attn"].split()[0]) > 1e-3  # it really ran in bfloat16
    assert {"training", "save and resume", "native, positions up to 48"} <= rows.keys()
    assert "the layers of the reference" in verdict.untested and "the real weights" in verdict.untested

    report = verdict.report.read_text()
    assert "a-secret" not in report and "VLLM_API_KEY=" in report and f"torch {version('torch')}" in report
    assert {path.name for path in verdict.report.parent.iterdir()} <= {"report.txt", "doctor.log", "worker_logs"}
    assert [path.name for path in verdict.report.parents[2].iterdir()] == ["doctor"]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"cluster.devices": 16, "actor.parallel": {"tp": 2, "pp": 4, "ep": 4}}),
        ("qwen2", {"cluster.devices": 4, "actor.parallel": {"cp": 2}, "model.dtype": "float16"}),
        ("llama", {"cluster.devices": 4, "actor.parallel": {"tp": 2, "pp": 2, "vpp": 2, "sequence_parallel": False}}),
        ("mixtral", {"cluster.devices": 3, "actor.recompute.granularity": "full", "stage": "ray_ppo"}),
        ("qwen3", {"cluster.devices": 3, "rollout.devices": 1, "actor.lora.rank": 4, "actor.offload.parameters": True}),
        ("deepseek_v3", {"cluster.devices": 2, "actor.backend": "fsdp2", "actor.parallel": {"ep": 2}}),
        ("mistral", {"actor.freeze": ["*embed*", "model.layers.3.*"], "actor.optimizer.swap_optimizer": True}),
    ],
)
def test_every_layout_is_joined_rightly(doctor, tiny, forked, family, settings):
    assert_right(verdict := doctor(tiny(family), settings))
    assert "model.layers.1.mlp" in verdict.rows("ok")
    if family == "qwen3_moe":
        assert "(tp=2 pp=2 ep=2 dp=1)" in verdict.text and "pipeline messages" in verdict.rows("ok")
        assert "the actor at pp=4 ep=4 dp=2: here it has pp=2 ep=2 dp=1" in verdict.untested


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", other_models.MODELS)
def test_a_model_with_no_family_is_compared_too(doctor, tmp_path, kind):
    assert_right(verdict := doctor(other_models.save(tmp_path / "model", kind), {"actor.backend": "fsdp2"}))
    assert len([name for name in verdict.rows("ok") if re.search(r"\.[01]\.", name)]) >= 8


def test_a_wrong_kernel_is_named_with_its_switch(doctor, tiny, doubles):
    verdict = doctor(tiny("qwen3"), {"cluster.device": "late_rows"})
    assert verdict.code == 1 and verdict.rows("FAIL").keys() == {"model.layers.0.mlp", "model.layers.1.mlp"}
    assert "model.layers.0.mlp is the first module that differs from float32, in the backward pass" in verdict.faults
    assert "kernels.use_fused_swiglu=false avoids it" in verdict.faults


@pytest.mark.slow
def test_a_wrong_kernel_of_the_sampler_is_named_with_its_switch(doctor, tiny, doubles):
    verdict = doctor(tiny("qwen3"), {"cluster.device": "wide_decoding", "rollout.max_sequences": 40})
    assert verdict.code == 1 and verdict.rows("FAIL").keys() == {"native, a full batch of 40"}
    assert "kernels.use_paged_attention=false avoids it" in verdict.faults


@pytest.mark.slow
@pytest.mark.parametrize(("device", "dtype"), [("npu", "bfloat16"), ("lenient", "float32")])
def test_the_doubles_pass(doctor, tiny, doubles, device, dtype):
    model = tiny("qwen3_moe", hidden_size=64, head_dim=16, moe_intermediate_size=32)
    assert_right(doctor(model, {"cluster.device": device, "model.dtype": dtype, "cluster.devices": 2}))


def test_a_kernel_that_fails_the_self_test_is_a_finding(doctor, tiny, doubles):
    verdict = doctor(tiny("qwen3"), {"cluster.device": "broken", "model.dtype": "bfloat16"})
    assert verdict.code == 1 and "npu_swiglu" in verdict.faults and "kernels.use_fused_swiglu=false" in verdict.faults
    assert "the trainer's layers" in verdict.untested and "Traceback" in verdict.text


@pytest.mark.slow
def test_a_right_engine_passes(doctor, tiny):
    with vllm_double.installed():
        assert_right(verdict := doctor(tiny("qwen3_moe"), {"rollout.engine": "vllm", "model.dtype": "bfloat16"}))
    assert "sleep and wake, weight sync" in verdict.rows("ok")["training"]


@pytest.mark.slow
def test_a_table_lost_in_sleep_is_named(doctor, tiny):
    with vllm_double.installed(lost_table=True):
        verdict = doctor(tiny("qwen3_moe"), {"rollout.engine": "vllm"})
    assert verdict.code == 1 and "vllm, a small batch" in verdict.rows("ok")
    assert "vllm, a prefill of 1504 tokens" in verdict.rows("FAIL")
    assert "loses state in its sleep" in verdict.faults and "rollout.devices avoids it" in verdict.faults


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("ignored", "rope", "settings", "named"),
    [
        ("truncate", {}, {"model.dtype": "bfloat16", "data.max_prompt_tokens": 400}, "truncate=false"),
        ("factor", {}, {"actor.backend": "fsdp2"}, "no factor, and so no yarn scaling"),
        ("beta_fast", {"beta_fast": 4.0}, {}, "no beta_fast"),
    ],
)
def test_a_wrong_rope_setting_is_named(doctor, tiny, ignored, rope, settings, named):
    model = tiny("qwen3", rope_parameters={**tiny_models.YARN, "rope_theta": 1e4, **rope})
    with vllm_double.installed(ignored_rope=ignored):
        verdict = doctor(model, {"rollout.engine": "vllm"}, settings)
    assert verdict.code == 1 and "vllm, rope" in verdict.rows("FAIL"), verdict.text
    assert f"as if the config had {named}." in verdict.faults


def test_state_that_a_checkpoint_loses_is_named(doctor, tiny, monkeypatch):
    monkeypatch.setattr(held_state, "KINDS", ("weights", "exp_avg"))
    verdict = doctor(tiny())
    assert verdict.rows("FAIL").keys() == {"save and resume"} and "the actor's exp_avg_sq of" in verdict.faults


@pytest.mark.slow
def test_weights_that_miss_their_update_are_named(doctor, tiny, monkeypatch):
    from megatron.core.optimizer import Float16OptimizerWithFloat16Params

    monkeypatch.setattr(Float16OptimizerWithFloat16Params, "_copy_main_params_to_model_params", lambda self: None)
    verdict = doctor(tiny(), {"model.dtype": "bfloat16"})
    assert verdict.code == 1 and "model.embed_tokens.weight is stale" in verdict.rows("FAIL")["updated weights"]


@pytest.fixture
def trained(tiny, tmp_path):
    def train(model, *settings):
        kept = {"run.steps": 2, "run.save_interval": 1, "run.save_rollouts": True}
        return runs.train(tmp_path / "run", runs.sampling_settings(model), SHORT, kept, *settings)

    return train


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v3", {}),
        ("llama", {"model.dtype": "bfloat16", "cluster.devices": 4, "actor.parallel": {"tp": 2, "pp": 2}}),
        ("qwen3_moe", {"actor.lora.rank": 2, "actor.backend": "fsdp2"}),
    ],
)
def test_a_saved_step_is_replayed_a_layer_at_a_time(doctor, trained, tiny, forked, monkeypatch, family, settings):
    run, chains = trained(tiny(family), settings), []
    usual = Reference.ends

    def ends(reference, trace, *arguments):
        chains.append((len(reference.outline.layers), trace))
        return usual(reference, trace, *arguments)

    monkeypatch.setattr(Reference, "ends", ends)
    assert_right(verdict := doctor(tiny(family), settings, flags=["--step", "2"]))
    assert {f"model.layers.{layer}.{part}" for layer in range(4) for part in PARTS} <= verdict.rows("ok").keys()
    # The layers, one after another, give the log-probs that the run itself drew with.
    held, trace = chains[0]
    assert held == (2 if family == "deepseek_v3" else 1)
    rows = runs.read_jsonl(run / "rollouts/step_0000002.jsonl")
    drawn = {(*row["prompt_ids"], *row["response_ids"]): row["logprobs"] for row in rows}
    expected = [value for one in trace.samples for value in drawn[(*one.prompt_ids, *one.response_ids)]]
    tolerance = 0.1 if "model.dtype" in settings else 1e-4
    assert trace.record.outputs["logprobs"].tolist() == pytest.approx(expected, abs=tolerance)


def with_a_loud_layer(folder, factor=100):
    model = tiny_models.build("qwen2")
    model.model.layers[2].mlp.gate_proj.weight.data *= factor
    model.save_pretrained(folder)
    tiny_models.save_tokenizer(folder)
    return folder


@pytest.mark.slow
def test_a_fault_that_only_a_real_layers_weights_bring_out_is_found_there(doctor, trained, tmp_path, doubles):
    trained(with_a_loud_layer(tmp_path / "model"))
    verdict = doctor(tmp_path / "model", {"cluster.device": "saturating"}, flags=["--step", "1"])
    assert verdict.code == 1 and verdict.rows("FAIL").keys() == {"model.layers.2.mlp"}
    assert "in the forward pass" in verdict.faults and "kernels.use_fused_swiglu=false avoids it" in verdict.faults


def test_a_nan_is_blamed_on_the_module_that_made_it(doctor, trained, tmp_path, monkeypatch):
    trained(model := with_a_loud_layer(tmp_path / "model"))
    right = cpu_pointwise.swiglu

    def swiglu(inputs):
        if inputs.requires_grad and inputs.abs().max() > 30:
            inputs.register_hook(lambda gradient: gradient * torch.nan)
        return right(inputs)

    monkeypatch.setattr(cpu_pointwise, "swiglu", swiglu)
    verdict = doctor(model, flags=["--step", "1"])
    assert verdict.code == 1 and verdict.rows("FAIL").keys() == {"model.layers.2.mlp"}, verdict.text
    assert "in the backward pass: by nan" in verdict.faults


@pytest.mark.slow
def test_a_weight_that_is_not_finite_does_not_pass_for_agreement(doctor, trained, tmp_path):
    trained(with_a_loud_layer(tmp_path / "model"))
    verdict = doctor(with_a_loud_layer(tmp_path / "spoilt", torch.nan), flags=["--step", "1"])
    assert verdict.code == 1 and "stop being finite in model.layers.2.mlp, in the forward pass" in verdict.faults


def test_a_hub_models_own_config_is_taken_and_not_the_planners(tiny, monkeypatch):
    monkeypatch.setattr(model_files, "download", lambda *args, **kwargs: tiny("qwen2"))
    real = load_recipe(find_recipe("quickstart"), {"model.path": "Qwen/Qwen2.5-7B-Instruct"})
    assert Shapes(real, [Role.ACTOR]).models["actor"].shape.layers == 28
    assert doctor_recipe._real_models(real, on_cpu=True)["actor"].fields["architectures"] == ["Qwen2ForCausalLM"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step", "3"], "has no rollouts of that step; train with run.save_rollouts=true"),
        (["--step", "0"], "--step must be 1 or more"),
        (["--devices", "0"], "--devices must be 1 or more"),
        (["--device", "xpu"], "no such device is visible"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(tiny, tmp_path, capsys, flags, message):
    assert main(["doctor", *flags, *runs.as_arguments(tmp_path / "run", runs.sampling_settings(tiny()))]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", LIBRARY)
@pytest.mark.parametrize("available", [1, 3, 8, 16])
def test_a_library_recipe_keeps_its_widths_and_is_runnable_once_cut(name, available, tmp_path):
    real = load_recipe(find_recipe(name), {}, needs_environment=False)
    cut = Cut(
        real,
        Shapes(real, real.roles().keys() - {"sampler"}).models,
        device_doubles.DoubleNpu(),
        available,
        tmp_path,
        one_layer_at_a_time=False,
    )
    whole, model = cut.real_models["actor"], cut.models["actor"]
    assert not all_problems(cut.recipe, cut.models, on_cpu=False) and cut.recipe.cluster.devices <= available
    assert model.tensor_shapes.items() <= whole.tensor_shapes.items() and model.shape.rope == whole.shape.rope
    # DeepSeek's first three layers are dense, and Qwen3.5's are delta nets.
    assert model.shape.layers == (4 if "deepseek" in name or "qwen3.5" in name else 2)
    assert cut.recipe.rollout.engine == real.rollout.engine
    assert cut.longest == cut.real_longest or available < 8
    if "deepseek" in name and available == 16:
        sizes = sizes_of(cut.recipe.actor.parallel, 16)
        assert sizes == {"tp": 4, "pp": 2, "vpp": 1, "cp": 1, "ep": 8, "etp": 1, "dp": 2}
        assert (cut.recipe.rollout.parallel.tp, cut.recipe.rollout.parallel.ep, cut.longest) == (4, 16, 10240)


def test_one_wrong_token_among_many_shows():
    exact = torch.ones(10_000, 4)
    found = exact.index_fill(0, torch.tensor([7]), 0)
    assert token_error(found, exact) == pytest.approx(0.25) and token_error(exact * 1.01, exact) == pytest.approx(
        0.01, 1e-3
    )


def test_sketches_add_up_and_keep_relative_errors():
    generator, rows = torch.Generator().manual_seed(0), range(300)
    whole, noise = torch.randn(2, 300, 50, generator=generator)
    halves = [sketch(whole[:, part], (rows, part), (300, 50)) for part in (range(20), range(20, 50))]
    exact, found = (sketch(one, (rows, range(50)), (300, 50)) for one in (whole, whole + 0.01 * noise))
    torch.testing.assert_close(sum(halves), exact)
    assert float((found - exact).norm() / exact.norm()) == pytest.approx(0.01, rel=0.1)
