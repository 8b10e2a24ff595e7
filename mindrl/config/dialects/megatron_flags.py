"""The command line of a `megatron.training` script that was given `--stage`."""

from mindrl.config.dialects import megatron_arguments as megatron
from mindrl.config.dialects.reader import Reader

SECTION = "megatron_flags"


def read(reader: Reader) -> None:
    """Translate the script's flags, which `mindrl.megatron_hook` has put in one section."""
    flags = reader.section(SECTION)
    stage = flags.get("stage")
    reader.put("stage", stage)
    if flags.peek("tokenizer_type") == "HuggingFaceTokenizer":
        reader.given[f"{SECTION}.tokenizer_type"] = "PretrainedFromHF"  # MindSpeed's name for it
    megatron.read_run(flags, bf16_by_default=False)
    megatron.read_role(flags, "actor")
    if stage.value == "ray_ppo":
        # One set of flags describes both trained models.
        for key in [key for key in reader.values if key.startswith("actor.")]:
            reader.set(key.replace("actor.", "critic.", 1), reader.values[key])
    flags.copy({"global_batch_size": "rollout.prompts_per_step", "tokenizer_model": "model.tokenizer"})
    flags.ignore(
        {
            "lengths are set by data.max_prompt_tokens and rollout.max_new_tokens": "seq_length",
            "a micro-batch is counted in tokens, by actor.max_tokens_per_micro_batch": "micro_batch_size",
        }
    )
