"""UniRL's autoregressive recipes. A `_target_` is a label, and is never imported."""

from mindrl.config.dialects.reader import Reader, Section, Value

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_DTYPES.update({name: name for name in _DTYPES.values()})
# A key's place in our schema, or (place, the dialect's default).
_KEYS = {
    "num_devices": "cluster.devices",
    "devices_per_node": "cluster.devices_per_node",
    "batch_size": "rollout.prompts_per_step",
    "num_rollouts": ("run.steps", 100),
    "weight_sync_interval": "rollout.sync.interval",
    "normalize_adv_by_std": "algorithm.normalize_by_std",
    "save_dir": "run.dir",
    "load_dir": "run.resume",
    "bundle.config.pretrained_model_ckpt_path": "model.path",
    "bundle.config.tokenizer_ckpt_path": "model.tokenizer",
    "bundle.config.trust_remote_code": "model.trust_remote_code",
    "pipeline.enable_thinking": "data.chat_template_kwargs.enable_thinking",
    "pipeline.system_instruction": "data.system_prompt",
    "backend.fsdp_cfg.sp_size": "actor.parallel.cp",
    "backend.fsdp_cfg.ep_size": "actor.parallel.ep",
    "backend.optimizer_cfg.learning_rate": "actor.optimizer.lr",
    "backend.optimizer_cfg.adam_epsilon": "actor.optimizer.eps",
    "backend.optimizer_cfg.weight_decay": "actor.optimizer.weight_decay",
    "rollout.config.system_instruction": "data.system_prompt",
    "rollout.config.tp_size": "rollout.parallel.tp",
    "rollout.config.concurrency": "rollout.max_sequences",
    "rollout.config.engine_kwargs.mem_fraction_static": "rollout.memory_fraction",
    "rollout.config.engine_kwargs.context_length": "rollout.max_model_len",
    "rollout.config.engine_kwargs.disable_cuda_graph": "rollout.eager",
    "reward.truncated_reward": ("reward.truncated_reward", "zero"),
    "reward.overlong_penalty_factor": "reward.overlong_penalty",
    "algorithm.clip_range": ("algorithm.clip_low", 1e-4),
    "algorithm.loss_agg_mode": "algorithm.loss_aggregation",
    "algorithm.horizon": ("algorithm.horizon", 8192),
    "sync.bucket_size_mb": "rollout.sync.bucket_mb",
    "sync.lora_merged": "rollout.sync.merge_lora",
    "stack.max_grad_norm": "actor.optimizer.clip_grad",
    "stack.num_updates_per_batch": "algorithm.updates_per_step",
    "data_source.args.run.data_path": "data.train",
    "data_source.args.run.seed": "run.seed",
    "sampling.samples_per_prompt": ("rollout.samples_per_prompt", 1),
    "sampling.temperature": ("rollout.temperature", 0.7),
    "sampling.top_p": ("rollout.top_p", 0.9),
    "sampling.top_k": ("rollout.top_k", 1024),
}
_EVALUATION = {
    "data_source.args.run.eval_data_path": "data.eval",
    "eval_num_prompts": ("eval.max_prompts", 60),
    "eval_samples_per_prompt": ("eval.samples_per_prompt", 16),
    "eval_temperature": "eval.temperature",
}
_WANDB = {"project_name": "project", "run_name": "name", "entity": "entity", "tags": "tags"}
_IDLE = {
    "each rank always loads only its own shard": "bundle.config.meta_init_transformer",
    "the device's own attention is used": "bundle.config.attn_implementation",
    "log-probs are always fp32": "bundle.config.logprob_precision pipeline.logprob_precision",
    "another key gives the precision, and master weights are always fp32": "bundle.config.model_precision "
    "bundle.config.autocast_precision pipeline.autocast_precision backend.fsdp_cfg.param_dtype "
    "backend.fsdp_cfg.master_dtype",
    "the model's own blocks are sharded": "backend.block_class_names backend.trainable_attr backend.fsdp_cfg.root_wrap",
    "it tunes FSDP without changing a result": "backend.fsdp_cfg.reshard_after_forward "
    "backend.fsdp_cfg.defer_grad_sync backend.fsdp_cfg.forward_prefetch backend.fsdp_cfg.fsdp_mode",
    "nothing is compiled, since every stream has another length": "backend.fsdp_cfg.use_torch_compile",
    "the schedule is constant": "backend.scheduler_cfg.total_steps backend.scheduler_cfg.warmup_steps",
    "the engine gets its weights from the actor": "rollout.config.pretrained_model_ckpt_path",
    "mindrl starts the engine, and gives it its requests": "rollout.config.backend rollout.config.samples_pre_expanded "
    "rollout.config.host rollout.config.port",
    "`sampling` takes its place": "rollout.config.max_new_tokens rollout.config.temperature rollout.config.top_p "
    "rollout.config.top_k",
    "verifiers run in processes of the driver's node": "reward.backend.base_device",
    "it wires UniRL's classes together": "algorithm.stage_attr algorithm.conditions_cls.path rollout.stage_attrs",
    "the engine's cache is always reset after a sync": "sync.flush_cache",
    "batch_size takes its place": "data_source.args.algorithm.prompts_per_rollout",
    "a checkpoint always holds all that resuming needs": "save_mode",
    "eval_interval is 0": " ".join(_EVALUATION),
    "report_to_wandb is off": " ".join(f"logging.{name}" for name in _WANDB),
    "truncated_reward is not soft": "reward.overlong_buffer_len",
    "the adapter has no dropout, bias or head of its own": "backend.lora_cfg.task_type",
}
_ONLY = {
    "adv_normalization_scope": ("group", "advantages are normalised within a group"),
    "algorithm.clip_schedule": ("constant", "the clip range is constant"),
    "backend.lora_cfg.dropout": (0, "dropout is always 0, so that the trainer scores what the sampler drew"),
    "backend.lora_cfg.bias": ("none", "adapters have no bias"),
}
# What the last part of a `_target_` means.
_LABELS = {
    "algorithm": ("algorithm.policy_loss", {"GRPO": "ppo", "GSPO": "gspo", "CISPO": "cispo"}),
    "backend": ("actor.backend", {"FSDPBackend": "fsdp2", "VeOmniBackend": "fsdp2"}),
    "rollout": (
        "rollout.engine",
        {"SGLangRolloutEngine": "sglang", "SGLangLLMRolloutEngine": "sglang", "TrainsideRolloutEngine": "native"},
    ),
    "reward.backend": (
        "reward.verifiers",
        {
            "MathVerifyRewardScorer": "math",
            "GSM8KExactMatchRewardScorer": "math",
            "MathBoxedRewardScorer": "math_17k_acc",
            "MCExactMatchRewardScorer": "multiple_choice",
        },
    ),
    "sampling": ("stage", {"ARSamplingParams": "ray_grpo"}),
}


def _read_labels(top: Section) -> None:
    reader = top.reader
    for section, (key, meanings) in _LABELS.items():
        found = top.get(f"{section}._target_")
        if (label := str(found.value).rpartition(".")[2]) in meanings:
            reader.set(key, meanings[label], found)
        else:
            reader.refuse(found, f"{label} is not implemented; use {' or '.join(meanings)}")
    top.ignore({"it only names a UniRL class": " ".join(key for key in reader.given if key.endswith("_target_"))})


def _read_backend(top: Section) -> None:
    reader = top.reader
    fsdp = reader.section("backend.fsdp_cfg")
    if fsdp.switch("mixed_precision", True).value:
        dtype = fsdp.choice("param_dtype", _DTYPES, "bf16")
    else:
        dtype = top.choice("bundle.config.model_precision", _DTYPES)
    reader.put("model.dtype", dtype)
    switches = fsdp.switch("activation_checkpointing"), top.switch("bundle.config.use_gradient_checkpointing")
    reader.set("actor.recompute.granularity", "full" if any(on.value for on in switches) else "none", *switches)
    for part in ("parameters", "gradients", "optimizer"):
        reader.put(f"actor.offload.{part}", fsdp.get("cpu_offload"))
    first, second = top.get("backend.optimizer_cfg.adam_beta1", 0.9), top.get("backend.optimizer_cfg.adam_beta2", 0.999)
    reader.set("actor.optimizer.betas", [first.value, second.value], first, second)

    scheduler = reader.section("backend.scheduler_cfg")
    updates = top.count("stack.num_updates_per_batch", 1).value
    schedule = scheduler.get("type", "constant")
    reader.put("actor.optimizer.schedule", schedule)
    for name, key in (("warmup_steps", "warmup_steps"), ("total_steps", "decay_steps")):
        # UniRL's schedule counts updates.
        if schedule.value != "constant" and (count := scheduler.count(name, least=0)).keys:
            reader.set(f"actor.optimizer.{key}", -(-count.value // updates), count)
    if (lora := reader.section("backend.lora_cfg")).exists():
        attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
        table = {"rank": ("rank", 8), "alpha": ("alpha", 16), "target_modules": ("targets", attention)}
        lora.copy(table, "actor.lora.")


def _read_sampling(top: Section) -> None:
    reader = top.reader
    longest = top.count("sampling.max_new_tokens", 512)
    reader.put("rollout.max_new_tokens", longest)
    if (samples := top.count("stack.micro_batch_size")).keys:
        reader.set("actor.max_tokens_per_micro_batch", samples.value * longest.value, samples)
    if (stop := top.get("sampling.stop_token_id")).keys:
        reader.set("rollout.stop_token_ids", [stop.value], stop)
    template = top.mapping("rollout.config.chat_template_kwargs")
    for name, value in (template.value or {}).items():
        reader.set(f"data.chat_template_kwargs.{name}", value, template)
    reader.put("rollout.engine_options", top.mapping("rollout.config.engine_kwargs"))
    temperature = reader.values["rollout.temperature"]
    top.only({"algorithm.sampling_temperature": (temperature, "the trainer scores at sampling.temperature")})


def _unless_zero(found: Value) -> Value:
    return Value(found.value or None, found.keys)


def read(reader: Reader) -> None:
    """Translate a UniRL recipe."""
    top = reader.section("")
    _read_labels(top)
    top.copy(_KEYS)
    _read_backend(top)
    _read_sampling(top)
    reader.put("algorithm.clip_high", top.get("algorithm.clip_range_high", reader.values["algorithm.clip_low"]))
    if reader.values["reward.truncated_reward"] == "soft":
        top.copy({"reward.overlong_buffer_len": ("reward.overlong_buffer", 4096)})
    reader.put("run.save_interval", _unless_zero(top.get("save_interval")))
    if (interval := top.get("eval_interval")).value:
        reader.put("run.eval_interval", interval)
        top.copy(_EVALUATION)
    if (reports := top.switch("logging.report_to_wandb")).value:
        reader.set("run.trackers", ["wandb"], reports)
        reader.section("logging").copy(_WANDB, "run.wandb.")
    top.ignore(_IDLE)
    top.only(_ONLY)
