import json
import os
import re
from urllib.parse import quote

import pytest

from mindrl.config.loading import load_recipe, recipe_yaml
from mindrl.config.secret_names import is_secret
from mindrl.config.secrets import Secrets, as_stored_now, stored_values
from tests.support import runs

KEY = "Zq81xWv37LmN0pTy"
OPTIONS = [
    *(
        {name: KEY}
        for name in [
            "token",
            "hf_token",
            "key",
            "judge_key",
            "apiKey",
            "accessToken",
            "api_key_2",
            "client_secret",
            "pwd",
        ]
    ),
    {"url": f"http://127.0.0.1:1/v1?model=judge&api_key={KEY}&n=1"},
    {"url": f"http://127.0.0.1:1/v1?key={KEY}"},
    {"url": f"http://127.0.0.1:1/blob?sv=1&sig={KEY}"},
    {"url": f"http://me:{KEY}@127.0.0.1:1/"},
    {"url": f"http://{KEY}@127.0.0.1:1/"},
    {"url": f"redis://:{KEY}@127.0.0.1:1/0"},
    {"headers": {"Authorization": f"Bearer {KEY}"}},
    {"headers": {"X-Auth-Token": KEY, "Accept": "application/json"}},
    {"headers": {"Cookie": f"session={KEY}"}},
    {"headers": [["Ocp-Apim-Subscription-Key", KEY]]},
    {"headers": [{"name": "X-Api-Key", "value": KEY}]},
    {"headers": [f"X-Api-Key: {KEY}"]},
    {"judges": [{"client": {"token": KEY}}]},
    {"api_keys": ["another-0123456789", KEY]},
    {"credentials": {"user": "somebody", "judge": KEY}},
    {"auth": ["me", KEY]},
    {"arguments": ["--api-key", KEY]},
    {"command": f"judge --token {KEY} --fast"},
    {"extra": json.dumps({"api_key": KEY})},
    {"database": f"Server=here;User=me;Password={KEY};"},
    {"anything": f"sk-{KEY}{KEY}"},
]
VARIABLES = [
    "OPENAI_API_KEY_2",
    "OPENAI_KEY2",
    "HF_TOKEN_BACKUP",
    "PGPASSWORD",
    "HFTOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "api_keys",
]
ORDINARY = {
    "max_tokens": 100000000,
    "tokenizer": "Qwen/Qwen2.5-7B",
    "stop_token_ids": [151645151, 3],
    "stop_token": "<|endoftext|>",
    "token": "</answer>",
    "eos_token": "end_of_text1",
    "key": "final_answer",
    "answer_key": "Solution_2024",
    "keywords": ["therefore1"],
    "author": "Shakespeare1",
    "api_base": "http://127.0.0.1:1/v1?api-version=2024-06-01&max_tokens=100000000",
    "api_key_env": "JUDGE_API_KEY",
    "api_key": "EMPTY",
    "token_file": "/etc/judge/token1",
    "pass_rate": "0.50000001",
    "prompt": "Keep the password secret. The key: reasoning. A token like Tok3nised counts. Bearer bonds too.",
}
ORDINARY_VARIABLES = {"TOKENIZERS_PARALLELISM": "disabled", "MAX_TOKENS": "100000000", "HF_TOKEN_PATH": "/etc/hf/t0ken"}


def recipe_with(*options, **settings):
    verifiers = [{"name": "math", "options": one} for one in options or [{}]]
    basics = {**runs.sampling_settings("model"), "reward.verifiers": verifiers, "cluster.device": "cpu"}
    return load_recipe(runs.EMPTY_RECIPE, {**basics, **settings})


def assert_hidden(recipe, secret=KEY):
    stored = stored_values(recipe)
    written = [recipe_yaml(recipe), recipe_yaml(recipe, whole=False), json.dumps(stored)]
    assert all(secret not in text and "${oc.env:" in text for text in written)
    # Resuming sees no change, from a checkpoint that hid it or from one that did not.
    assert as_stored_now(stored, recipe) == as_stored_now(recipe.model_dump(), recipe) == stored


def test_a_secret_is_hidden_wherever_it_stands_and_the_stored_recipe_runs_again(tmp_path, monkeypatch):
    # Each has a value of its own, so that none is hidden thanks to another.
    keys = [f"{number:02}{KEY}" for number in range(len(OPTIONS))]
    options = [json.loads(json.dumps(one).replace(KEY, key)) for one, key in zip(OPTIONS, keys, strict=True)]
    assert_hidden(recipe := recipe_with(*options))
    secrets = Secrets(recipe)
    for one, key in zip(options, keys, strict=True):
        assert KEY not in secrets.hidden(f"401 for {one}"), one
        if "anything" not in one and "Cookie" not in str(one):
            assert KEY not in secrets.hidden(f"the server refused {key}."), one
    (tmp_path / "recipe.yaml").write_text(recipe_yaml(recipe))
    for value, name in secrets.names.items():
        monkeypatch.setenv(name, value)
    assert load_recipe(tmp_path / "recipe.yaml", {}).reward == recipe.reward


def test_variables_and_the_recipes_own_urls(monkeypatch):
    assert_hidden(recipe := recipe_with(**{"cluster.env": {name: name + KEY for name in VARIABLES}}))
    assert stored_values(recipe)["cluster"]["env"] == {name: f"${{oc.env:{name}}}" for name in VARIABLES}
    assert_hidden(recipe_with(**{"rollout.engine": "sglang", "rollout.urls": [f"http://127.0.0.1:1/?token={KEY}"]}))
    monkeypatch.setenv("JUDGE_TOKEN_2", KEY)
    stored = stored_values(recipe_with({"url": f"http://127.0.0.1:1/?api_key={KEY}"}))
    assert stored["reward"]["verifiers"][0]["options"] == {"url": "http://127.0.0.1:1/?api_key=${oc.env:JUDGE_TOKEN_2}"}


def test_ordinary_settings_and_words_stay(monkeypatch):
    for name, value in ORDINARY_VARIABLES.items():
        monkeypatch.setenv(name, value)
    recipe = recipe_with(ORDINARY, **{"cluster.env": ORDINARY_VARIABLES})
    assert stored_values(recipe) == recipe.model_dump()
    text = f"{ORDINARY} in {os.getcwd()}; mail a@b.org, see http://127.0.0.1:80?to=a@b.org&page=12345678"
    assert Secrets(recipe).hidden(text) == text


def test_two_secrets_of_one_name_get_two_variables(monkeypatch):
    monkeypatch.setenv("TOKEN", "of-something-else")
    text = recipe_yaml(recipe_with({"token": KEY}, {"token": KEY[::-1]}))
    assert re.findall(r"oc.env:(\w+)", text) == ["TOKEN_2", "TOKEN_3"]


@pytest.mark.parametrize("password", ["hunter2", 20240131, "p@ss/w\\rd'\"é+1"])
def test_passwords_that_are_short_numbers_or_escaped(password):
    recipe = recipe_with({"password": password})
    assert stored_values(recipe)["reward"]["verifiers"][0]["options"] == {"password": "${oc.env:PASSWORD}"}
    if len(text := str(password)) >= 8:
        for spelled in (quote(text, safe=""), repr(text)[1:-1], json.dumps(text)[1:-1]):
            assert Secrets(recipe).hidden(f"with {spelled}.") == "with ${oc.env:PASSWORD}."


def test_what_only_the_users_code_or_an_old_checkpoint_knows():
    recipe = recipe_with()
    for text in (f"Max retries with url: /v1?api_key={KEY} (Caused", f"Bearer {KEY}", f"http://me:{KEY}@127.0.0.1/"):
        assert KEY not in (hidden := Secrets(recipe).hidden(text)) and Secrets(recipe).hidden(hidden) == hidden
    old = recipe_with({"token": KEY}, **{"cluster.env": {"API_KEY_2": KEY[::-1]}}).model_dump()
    assert KEY not in (shown := str(as_stored_now(old, recipe))) and KEY[::-1] not in shown


@pytest.mark.parametrize("name", ["REWARD_TOKEN", "TOOL_TOKEN", "reward_key"])
def test_a_random_value_is_a_secret_even_under_a_name_that_fields_have(name):
    assert is_secret(name, "A8f3kLm29xQp7Zr1")
    assert not is_secret(name, "groundTruthAnswer2024") and not is_secret(name, "gsm8k_v2_final_answer")


@pytest.mark.parametrize("name", ["NODE_TOKEN", "REWARD_TOKEN", "TOOL_KEY"])
def test_a_variable_named_token_or_key_is_a_secret_whatever_it_holds(name):
    assert is_secret(name, "some plain words", is_variable=True)
