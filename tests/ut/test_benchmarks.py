"""That benchmarks run, and count right. Nothing here is timed."""

import re
import sys

import pytest

from benchmarks import agent, conversations, driver
from benchmarks.roofline import Ceilings, Group, limits
from benchmarks.synthetic import SIZES
from checkpoint_convert.model_config import parse_model_config
from mindrl.planning.flops import parameter_count
from tests.support import chat_formats, runs
from tests.support.processes import Command

DENSE, EXPERTS = map(parse_model_config, SIZES["full"].models.values())


def benchmark(tmp_path, *arguments):
    command = sys.executable, "-m", "benchmarks.accelerator", "--device", "cpu", *arguments
    return Command(*command, folder=tmp_path, PYTHONPATH=str(runs.ROOT))


def test_the_models_have_the_published_sizes():
    whole = parse_model_config({**EXPERTS.fields, "num_hidden_layers": 48})
    assert (parameter_count(DENSE), parameter_count(whole)) == (1_720_574_976, 30_532_122_624)


def test_the_roofline_of_a_step_worked_out_by_hand():
    found = limits(DENSE, 2, [Group(100, [512] * 8)] * 32, Ceilings(800e12, 3e12))
    # 511 passes read 3.44 GB of weights, and on average 3,200 + 256 x 256 tokens' keys of 114,688 bytes.
    decoding = 511 * (3.441e9 + (3200 + 256 * 256) * 114688) / 3e12
    # A token costs 2.819 GFLOP in the layers and 0.622 in the head, and a pair 229,376 FLOP.
    prefill = 3200 * (2.819e9 + 50.5 * 229376) + 32 * 0.622e9
    forward = prefill + 256 * 511 * (3.441e9 + 356 * 229376)
    expected = [decoding + prefill / 800e12, forward / 800e12, 3 * forward / 800e12]
    assert [limit.seconds for limit in found.values()] == pytest.approx(expected, rel=1e-3)


def test_a_lone_row_reads_only_its_own_experts():
    found = limits(EXPERTS, 2, [Group(1, [2])], Ceilings(1e30, 1.0))
    a_layer = 2 * 2048 * (32 + 4) * 128 + 128 * 2048 + 8 * 3 * 2048 * 768
    assert found["sampling"].seconds == pytest.approx(2 * (3 * a_layer + 151936 * 2048), rel=1e-3)


def test_a_response_token_costs_the_driver_seven_words():
    """Its id goes to two roles, each returns a log-prob and an entropy, and the actor gets the reference's log-prob."""
    (_, short), (_, long) = (driver.time_step(8, length, groups=8) for length in (100, 200))
    assert (long - short) / (8 * 16 * 100) == pytest.approx(7 * 4, rel=0.01)


@pytest.mark.parametrize("rewrites", [True, False])
@pytest.mark.slow_after(1)
def test_an_agents_common_prefixes_are_computed_once(tmp_path, rewrites):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    counts = agent.measure(tmp_path / "agent", rewrites, 1, **sizes)
    assert counts.distinct <= min(counts.sampled, counts.trained)
    assert max(counts.sampled, counts.trained) <= 1.1 * counts.distinct
    assert counts.trained_by_call > 3 * counts.distinct


@pytest.mark.parametrize(("template", "sequences"), [("qwen2_5", 1), ("qwen3", 3)])
def test_a_conversation_is_one_sequence_unless_its_template_rewrites_earlier_turns(tmp_path, template, sequences):
    folder = chat_formats.save_tokenizer(tmp_path, template)
    assert conversations.measure(folder, turns=3, seconds=0.01)[:2] == [3, sequences]


@pytest.mark.parametrize(
    ("arguments", "cases"),
    [(["--workloads", "maths", "--models", "experts", "--peers"], 1), ([], 6)],
    ids=["one", "all"],
)
@pytest.mark.slow_after(1)
def test_the_tiny_size_prints_every_table(tmp_path, arguments, cases):
    with benchmark(tmp_path, "--size", "tiny", *arguments) as command:
        output = command.finish(0)
    for phase in ("sampling", "reference", "update", "step"):
        assert len(re.findall(rf"^\| {phase} \| [\d.e-]+ \| [\d.e-]+ \| [\d.]+ \| [\d.]+% \|", output, re.M)) == cases
    assert output.count("token_mult_prob_error is 1.0000") == output.count("peak memory of mindrl") == cases
    assert re.search(r"top kernels of sampling.*aten::.*top kernels of update.*aten::", output, re.S)
