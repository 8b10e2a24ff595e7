"""MindSpeed-LLM: `training`, `actor_rollout_ref`, `critic`, `reward`, `algorithm` and `resource_pool`."""

from mindrl.config.dialects import megatron_arguments as megatron
from mindrl.config.dialects.reader import Reader, Section, Value

_ACTOR = {
    "ppo_epochs": "algorithm.epochs",
    "entropy_coeff": "algorithm.entropy_coef",
    "temperature": "rollout.temperature",
    "top_k": "rollout.top_k",
}
_ALGORITHM = {
    "gamma": "algorithm.gamma",
    "lam": "algorithm.lam",
    "missing_eos_penalty": "reward.missing_eos_penalty",
    "kl_ctrl.kl_coef": "algorithm.kl_coef",
}
_CRITIC = {"cliprange_value": "critic.value_clip", "critic_update_epochs": "critic.epochs"}
# Each role's section, and its name in `resource_pool`.
_OTHER_ROLES = {
    "reference": ("actor_rollout_ref.ref", "ref"),
    "critic": ("critic", "critic"),
    "reward_model": ("reward", "reward"),
}


def _read_sampling(actor: Section) -> int:
    """Translate the batch size, the lengths and the sampling parameters, and return the samples in a step."""
    reader = actor.reader
    prompts = actor.required("global_batch_size")
    count = actor.count("n_samples_per_prompt", 1)
    reader.put("rollout.prompts_per_step", prompts)
    reader.put("rollout.samples_per_prompt", count)
    total = actor.required("seq_length")
    prompt = actor.count("max_prompt_length", 512)
    reader.put("data.max_prompt_tokens", prompt)
    reader.set("data.overlong_prompts", "truncate")
    if total.value <= prompt.value:
        reader.problem(f"seq_length ({total.value}) must exceed max_prompt_length ({prompt.value}) by the response")
    reader.set("rollout.max_new_tokens", max(total.value - prompt.value, 1), total, prompt)
    if (at_once := actor.count("num_samples_per_step")).keys:
        reader.set("rollout.max_sequences", at_once.value * count.value, at_once)
    top_p = actor.number("top_p")
    reader.set("rollout.top_p", top_p.value or 1.0, top_p)  # 0 is off
    if not (draws := actor.switch("do_sample")).value:
        reader.set("rollout.temperature", 0.0, draws)
    return prompts.value * count.value


def _read_updates(arguments: Section, name: str, role: str, samples: int) -> None:
    """Translate the mini-batch size `name`, in samples of one data parallel rank, into updates in a step."""
    reader = arguments.reader
    size = arguments.count(name)
    tp, pp, cp = (reader.values.get(f"{role}.parallel.{kind}", 1) for kind in ("tp", "pp", "cp"))
    replica_size = tp * pp * (cp if type(cp) is int else 1)
    dp = max(reader.values.get(f"{role}.devices", 1) // replica_size, 1)
    if size.keys:
        key = f"{'algorithm' if role == 'actor' else role}.updates_per_step"
        reader.set(key, reader.ratio(samples, size.value * dp, size), size)


def _read_actor_pool(actor: Section, pool: Value) -> None:
    reader = actor.reader
    train, infer = actor.required("num_gpus_for_train"), actor.required("num_gpus_for_infer")
    reader.put("actor.devices", train)
    reader.put("rollout.devices", infer)
    for key in [key for key in reader.values if key.startswith("actor.parallel.")]:
        reader.set(key.replace("actor.", "rollout.", 1), reader.values[key])
    if pool.value and sum(pool.value) != train.value + infer.value:
        reader.problem(
            f"resource_pool.actor_rollout has {sum(pool.value)} devices, "
            f"but num_gpus_for_train and num_gpus_for_infer add up to {train.value + infer.value}"
        )


def _read_algorithm(algorithm: Section, is_ppo: bool) -> None:
    reader = algorithm.reader
    algorithm.copy(_ALGORITHM)
    reader.put("algorithm.advantage_estimator", algorithm.choice("adv_estimator", megatron.ESTIMATORS))
    if is_ppo:
        reader.put("algorithm.kl_estimator", algorithm.choice("kl_penalty", megatron.KL_ESTIMATORS, "kl"))
    if algorithm.choice("kl_ctrl.type", {"fixed": False, "adaptive": True}).value:
        algorithm.copy({"kl_ctrl.target_kl": "algorithm.kl_target", "kl_ctrl.horizon": "algorithm.kl_horizon"})
    algorithm.ignore(
        {
            "MindSpeed-LLM's GRPO always puts k3 in the loss": "kl_penalty",
            "the KL controller is fixed": "kl_ctrl.target_kl kl_ctrl.horizon",
            "reward.verifier is off": "verifier_function verifier_weight",
        }
    )


def read(reader: Reader) -> None:
    """Translate a MindSpeed-LLM recipe."""
    actor = megatron.role_arguments(reader, "actor_rollout_ref.actor_rollout", "training")
    pools, algorithm = reader.section("resource_pool"), reader.section("algorithm")
    stage = actor.choice("stage", {"ray_ppo": "ray_ppo", "ray_grpo": "ray_grpo"}, "ray_ppo")
    reader.put("stage", stage)
    megatron.read_run(actor, bf16_by_default=False)
    megatron.read_role(actor, "actor")
    actor.copy(_ACTOR)
    samples = _read_sampling(actor)
    for bound in ("low", "high"):
        reader.put(f"algorithm.clip_{bound}", actor.get("clip_ratio"))
    actor.only({"shuffle_minibatch": (False, "mini-batches are always consecutive samples")})
    _read_actor_pool(actor, pools.numbers("actor_rollout"))
    _read_updates(actor, "ppo_mini_batch_size", "actor", samples)
    megatron.read_micro_batch("actor", actor.count("micro_batch_size"), reader)
    _read_algorithm(algorithm, stage.value == "ray_ppo")

    for role, (name, pool_name) in _OTHER_ROLES.items():
        pool = pools.numbers(pool_name)
        section = reader.section(name)
        if role == "reward_model" and not pool.value:
            section.ignore_all("resource_pool gives the reward model no devices")
        elif section.exists():
            arguments = megatron.role_arguments(reader, name, "training")
            megatron.read_role(arguments, role)
            reader.set(f"{role}.devices", pool.value and sum(pool.value), pool)
            megatron.read_micro_batch(role, arguments.count("micro_batch_size"), reader)
            if role == "critic":
                arguments.copy(_CRITIC)
                _read_updates(arguments, "critic_mini_batch_size", role, samples)
            elif role == "reward_model":
                reader.put("reward_model.path", arguments.get("load"))
    if reader.section("reward").switch("verifier").value:
        megatron.read_verifiers(algorithm, "acc")
    else:
        reader.set("reward.verifiers", [])
    reader.set("cluster.devices", sum(value for key, value in reader.values.items() if key.endswith(".devices")))
    megatron.ignore_other_models(reader)
