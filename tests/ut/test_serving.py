"""A saved policy, loaded by transformers alone, tokenises and stops as it did in training."""

import json
import shutil

import pytest
import torch
import transformers

from checkpoint_convert import model_files
from mindrl.cli import main
from tests.support import runs, tiny_models

STOPS = list(range(30, 40))
REMOTE_TOKENIZER = """
from pathlib import Path
from transformers import PreTrainedTokenizerFast

class OwnTokenizer(PreTrainedTokenizerFast):
    def __init__(self, *args, **options):
        self.extra = Path(options["name_or_path"], "own_words.dat").read_text()
        self.beside = "model.safetensors"
        super().__init__(*args, **options)
"""


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def responses(run):
    return [row["response_ids"] for path in sorted(run.glob("rollouts/*.jsonl")) for row in runs.read_jsonl(path)]


def test_a_run_and_its_exports_stop_at_the_models_the_tokenizers_and_the_recipes_ids(tmp_path, tiny):
    model, tokenizer = shutil.copytree(tiny(), tmp_path / "model"), tmp_path / "tokenizer"
    edit_json(model / "generation_config.json", eos_token_id=[3, 20], do_sample=True, temperature=0.5)
    (model / "chat_template.jinja").write_text("not the template of this run")
    tiny_models.save_tokenizer(tokenizer)
    (tokenizer / "additional_chat_templates").mkdir()
    (tokenizer / "additional_chat_templates/rag.jinja").write_text("another")
    settings = {"model.tokenizer": tokenizer, "rollout.stop_token_ids": STOPS, "actor.lora.rank": 2}
    settings |= {"rollout.max_new_tokens": 30, "rollout.samples_per_prompt": 24, "run.save_rollouts": True}
    run = runs.train(tmp_path / "run", runs.sampling_settings(model, 1), settings)

    stops = {2, 3, 20, *STOPS}
    assert not any(stops & set(ids[:-1]) for ids in responses(run))
    assert {3, 20} <= {ids[-1] for ids in responses(run)}
    templates = transformers.AutoTokenizer.from_pretrained(tokenizer).chat_template
    for folder in (run / "hf", run / "adapter", runs.last_checkpoint(run)):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == templates and len(templates) == 2
        config = transformers.GenerationConfig.from_pretrained(folder)
        assert set(config.eos_token_id) == stops and config.temperature == 0.5
    torch.manual_seed(0)
    drawn = tiny_models.load(run / "hf").generate(torch.tensor([[1, 5, 6]] * 16), max_new_tokens=60, pad_token_id=0)
    ends = [row[place:] for row in drawn[:, 3:].tolist() for place, token in enumerate(row) if token in stops]
    assert all(set(end[1:]) <= {0} for end in ends) and any(end[0] in STOPS for end in ends)


def test_convert_carries_a_tokenizer_with_code_and_files_of_its_own(tmp_path, tiny):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "own_code.py").write_text(REMOTE_TOKENIZER)
    auto_map = {"AutoTokenizer": [None, "own_code.OwnTokenizer"]}
    edit_json(model / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="OwnTokenizer")
    vocabularies = ("own_words.dat", "spiece.model", "tiktoken.model", "tekken.json", "qwen.tiktoken")
    for name in (*vocabularies, "notes.txt"):
        (model / name).write_text(name)
    assert main(["convert", str(model), str(tmp_path / "mcore"), "--to", "mcore"]) == 0
    assert main(["convert", str(tmp_path / "mcore"), str(tmp_path / "hf"), "--to", "hf"]) == 0
    assert all((tmp_path / "hf" / name).read_text() == name for name in vocabularies)
    assert (tmp_path / "hf/own_code.py").read_text() == REMOTE_TOKENIZER
    assert not (tmp_path / "mcore/model.safetensors").exists() and not (tmp_path / "hf/notes.txt").exists()


def test_a_new_generation_config_keeps_what_config_json_said(tmp_path):
    model_files.add_stop_ids(tmp_path, [9, 3], {"bos_token_id": 1, "eos_token_id": 7, "pad_token_id": 0})
    config = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert (config.bos_token_id, config.eos_token_id, config.pad_token_id) == (1, [7, 3, 9], 0)


def test_a_resumed_run_renders_with_the_date_of_its_start(tmp_path, tiny):
    model = shutil.copytree(tiny(), tmp_path / "model")
    template = model / "chat_template.jinja"
    template.write_text("{{ strftime_now('%Y%m%d') }}" + template.read_text())
    settings = {"run.save_rollouts": True}
    run = runs.train(tmp_path / "run", runs.sampling_settings(model, 1), settings)
    assert runs.read_state(run)["date"]
    edit_json(runs.last_checkpoint(run) / "state.json", date="2021-03-01T10:00:00")
    runs.train(run, runs.sampling_settings(model, 2), settings)
    decode = transformers.AutoTokenizer.from_pretrained(model).decode
    assert all(decode(row["prompt_ids"]).startswith("20210301") for row in runs.read_jsonl(max(run.glob("rollouts/*"))))
    assert runs.read_state(run)["date"] == "2021-03-01T10:00:00"


@pytest.mark.parametrize("backend", ["megatron", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_attn_factor_is_ignored_as_in_transformers_with_a_warning(tmp_path, tiny, backend):
    model = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    edit_json(model / "config.json", rope_parameters={**tiny_models.YARN, "rope_theta": 1e4, "attn_factor": 0.5})
    settings = {"run.save_rollouts": True, "actor.backend": backend}
    run = runs.train(tmp_path / "run", runs.sampling_settings(model, 1), settings)
    reference = tiny_models.load(model)
    for row in runs.read_jsonl(max(run.glob("rollouts/*"))):
        ids = torch.tensor(row["prompt_ids"] + row["response_ids"])
        logprobs = reference(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        assert row["logprobs"] == pytest.approx(logprobs[len(row["prompt_ids"]) - 1 :].tolist(), abs=1e-4)
    assert (run / "train.log").read_text().count("attn_factor has no effect") == 1
    assert "attn_factor" not in (run / "hf/config.json").read_text()
