"""Read by an engine's rules, the config that we write must give what transformers computes from the user's."""

import pytest
import torch

from mindrl import InputError
from mindrl.sampling.engine_config import engine_config
from tests.support import ropes
from tests.support.vllm_double_model import rope_table


@pytest.mark.parametrize(("family", "rope"), ropes.ROPES)
def test_vllm_ascend_rotates_as_transformers_does(family, rope):
    parameters = engine_config(ropes.model_with(family, rope), "float32", "vllm")["rope_parameters"]
    table = rope_table(parameters, ropes.SIZE, ropes.LENGTH, is_latent=family == "deepseek_v3")
    torch.testing.assert_close(table, ropes.expected_table(family, rope), atol=2e-4, rtol=0)


def test_sglang_is_told_the_length_that_yarn_gives():
    """It applies no factor where the rope has an original length, and refuses a longer `context_length`."""
    model = ropes.model_with("qwen3", {**ropes.YARN, "original_max_position_embeddings": 400})
    assert engine_config(model, "float32", "sglang")["max_position_embeddings"] == 1600


@pytest.mark.parametrize(
    ("rope", "changes", "named"),
    [
        ({"rope_type": "linear", "factor": 2.0}, {}, "the rope type linear"),
        ({**ropes.YARN, "truncate": False}, {}, "truncate false"),
        (ropes.YARN, {"rope_interleave": False}, "rope_interleave false"),
    ],
)
def test_a_latent_rope_that_vllm_would_ignore_is_refused(rope, changes, named):
    with pytest.raises(InputError, match=f"vllm does not implement .*{named}"):
        engine_config(ropes.model_with("deepseek_v3", rope, **changes), "float32", "vllm")
