"""The library's datasets, with their real cards' subsets, files and columns, and one made-up row in each split."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

TRAINING, HELD_OUT = "What is 6 times 7?", "What is 5 squared?"
_DAPO = {
    "prompt": TRAINING,
    "solution": "42",
    "data_source": "math_dapo",
    "source_prompt": [{"content": f"Solve this. {TRAINING}", "role": "user"}],
    "ability": "MATH",
    "reward_model": {"ground_truth": "42", "style": "rule"},
    "extra_info": {"index": "0"},
}
_WORKED = {"problem": HELD_OUT, "solution": "It is not 7, since 5 times 5 is 25."}
_GSM8K = {
    "train": {"question": TRAINING, "answer": "6 * 7 = <<6*7=42>>42\n#### 42"},
    "test": {"question": HELD_OUT, "answer": "5 * 5 = <<5*5=25>>25\n#### 25"},
}
# By subset and split. AIME's answers have three digits, and its only split is called `train`.
_PARQUET = {
    "open-r1/DAPO-Math-17k-Processed": {subset: {"train": _DAPO} for subset in ("all", "cn", "en")},
    "openai/gsm8k": dict.fromkeys(("main", "socratic"), _GSM8K),
    "HuggingFaceH4/aime_2024": {"default": {"train": {"id": 1, **_WORKED, "answer": "025", "url": "", "year": "2024"}}},
}
_MATH_500 = {**_WORKED, "answer": "25", "subject": "Algebra", "level": 1, "unique_id": "test/algebra/1.json"}


def write(name, parent):
    (folder := parent / name).mkdir(parents=True, exist_ok=True)
    if name == "HuggingFaceH4/MATH-500":
        (folder / "test.jsonl").write_text(json.dumps(_MATH_500) + "\n")
        return folder
    configs = []
    for subset, splits in _PARQUET[name].items():
        part = "data" if subset == "default" else subset
        (folder / part).mkdir(exist_ok=True)
        for split, row in splits.items():
            pq.write_table(pa.Table.from_pylist([row]), folder / part / f"{split}-00000-of-00001.parquet")
        configs.append({"config_name": subset, "data_files": [{"split": s, "path": f"{part}/{s}-*"} for s in splits]})
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    return folder
