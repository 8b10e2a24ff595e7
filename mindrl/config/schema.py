"""The recipe. A key's docstring is its entry in docs/recipe.md."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from checkpoint_convert import Layout
from mindrl.config.provenance import Provenance

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
Auto = Literal["auto"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _number_list(value: Any) -> Any:
    if isinstance(value, str):
        return [int(item) if item.strip().isdigit() else item for item in value.split(",")]
    return value if value is None else _as_list(value)


def _named_verifiers(value: Any) -> Any:
    return [{"name": item} if isinstance(item, str) else item for item in _as_list(value)]


def _as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else str(value) if isinstance(value, int | float) else value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Model(Section):
    path: Text
    """A Hugging Face name or folder, or an mcore checkpoint of any layout."""
    config: dict[str, Any] | None = None
    """The fields of config.json, in place of the model's own. For a checkpoint that has none."""
    tokenizer: Text | None = None
    """A Hugging Face name or folder. Unset, `path`."""
    dtype: Dtype = "auto"
    """`auto` is float32 on CPU and bfloat16 on accelerators. Half types keep fp32 master weights."""
    rope_scaling: dict[str, Any] | None = None
    """Replaces the model's own, in transformers' form. It reaches the sampler and the exported config."""
    trust_remote_code: bool = False
    """Lets the tokenizer run code that came with the model."""


class Data(Section):
    train: Text | None = None
    """A JSONL file, a prefix of MindSpeed's `.bin` and `.idx` files, or `builtin:sums`. Required, except to replay."""
    split: Annotated[Annotated[list[NonNegative], Field(max_length=3)] | None, BeforeValidator(_number_list)] = None
    """Shares of `train`, in order, for training, evaluation and neither: `98,2,0`. `eval` replaces the second."""
    eval: Text | dict[str, Text] | None = None
    """A JSONL file, `builtin:sums-eval`, or several by name: `{gsm8k: a.jsonl, aime: b.jsonl}`."""
    prompt_key: Text = "auto"
    """The field with text or messages. `auto` tries prompt, question, problem, messages, query, instruction."""
    answer_key: Text = "auto"
    """`auto` tries answer, ground_truth, reward_model.ground_truth, metadata.answer, solution, label, target."""
    system_prompt: str | None = None
    """Put before every prompt that has no system message."""
    prompt_template: str | None = None
    """Wraps the last user message, which takes the place of `{prompt}`. Other braces stay as they are."""
    use_chat_template: bool = True
    """False, or a tokenizer with no template, feeds plain prompts as they are."""
    chat_template_kwargs: dict[str, Any] = {}
    """Arguments of the chat template, such as `{enable_thinking: false}`."""
    max_prompt_tokens: Count | None = None
    """The longest prompt. Unset, what the model's context leaves beside the response."""
    overlong_prompts: Literal["refuse", "drop", "truncate"] = "refuse"
    """What happens to a longer prompt. `truncate` keeps its end, where the chat template opens the response."""
    shuffle: bool = True
    """A new order in each epoch, from `run.seed`."""


class Parallel(Section):
    tp: Count = 1
    """Tensor parallel size. It may exceed the KV head count."""
    pp: Count = 1
    """Pipeline parallel size."""
    cp: Count = 1
    """Context parallel size."""
    ep: Count = 1
    """Shards of the experts. With `etp`, they reuse the ranks of a pipeline stage."""
    etp: Count = 1
    """Tensor parallel size within an expert. It divides `tp`."""
    vpp: Count = 1
    """Virtual stages on each pipeline rank."""
    layers: Annotated[list[Count] | None, BeforeValidator(_number_list)] = None
    """Layers in each of the `pp` x `vpp` stages. Unset, as even as they go."""
    sequence_parallel: bool = True
    """With `tp` above 1, also splits the activations between layers. Models with experts need it."""

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.pp, self.ep, self.etp, self.vpp, (self.layers and tuple(self.layers)) or None)

    @property
    def replica_size(self) -> int:
        return self.tp * self.pp * self.cp

    @property
    def expert_span(self) -> int:
        """The devices that hold one copy of all experts."""
        return self.ep * self.etp * self.pp


class Sync(Section):
    interval: Count = 1
    """Steps between syncs."""
    bucket_mb: Positive = 256.0
    """The most MiB of weights in one transfer, unless one layer is larger."""
    transport: Literal["device", "host"] = "device"
    """`host` goes through the CPU's memory and gloo, which is slower and works anywhere."""
    merge_lora: bool = True
    """Sends weights with their adapters merged in. False sends the adapters alone."""


class Agreement(Section):
    warn: Positive | None = 1.05
    """Warns when a step's `token_mult_prob_error` is above this."""
    stop: Positive | None = 10.0
    """Stops the run when it is above this."""
    probe_interval: Count | None = None
    """Probes the engine at every so many syncs. It is always probed after the first."""
    probe_tolerance: Positive | Auto = "auto"
    """The most `token_mult_prob_error` that a probe allows. `auto` is 1.002 in float32, else 1.1."""


class EnvironmentSettings(Section):
    name: Text | None = None
    """`calculator`, `module:Class` or `file.py:Class`. Unset, a response is one turn."""
    options: dict[str, Any] = {}
    """Keyword arguments of the class."""
    max_turns: Count = 8
    """The model's turns in an episode."""
    timeout: Positive = 600.0
    """Seconds for one call of `reset` or `step`."""
    concurrency: Count = 256
    """Calls that may run at a time."""


class Rollout(Section):
    engine: Literal["native", "vllm", "sglang", "replay"] = "native"
    """`native` samples from the trainer's weights; `replay` trains on saved rollouts."""
    path: Text | None = None
    """For `replay`: a file or folder of saved rollouts."""
    prompts_per_step: Count = 4
    """Groups in a step."""
    samples_per_prompt: Count = 8
    """Responses in a group."""
    max_new_tokens: Count | None = None
    """The longest response. Required; `replay` needs it only as a horizon."""
    temperature: NonNegative = 1.0
    """0 is greedy, and is scored at temperature 1."""
    top_k: Annotated[int, Field(ge=-1)] = 0
    """Samples from this many of the likeliest tokens. 0 and -1 are off."""
    top_p: TopP = 1.0
    """Samples from the fewest tokens that hold this much of what `top_k` leaves."""
    min_p: Fraction = 0.0
    """Leaves out tokens below this share of the likeliest one's probability."""
    stop_token_ids: list[Whole] = []
    """In addition to every stop id that the model and its tokenizer declare."""
    max_sequences: Count = 64
    """Sequences that one replica decodes at a time. It bounds the KV cache."""
    devices: Count | None = None
    """Gives sampling a pool of this many devices, with a copy of the weights. Unset, it runs in the actor."""
    parallel: Parallel = Parallel()
    """The layout of that pool, or of a vLLM or SGLang replica on the actor's devices."""
    dtype: Dtype = "auto"
    """For vLLM and SGLang. `auto` is `model.dtype`."""
    memory_fraction: TopP = 0.6
    """For vLLM and SGLang: the share of a device's memory for weights and KV cache."""
    max_model_len: Count | None = None
    """For vLLM and SGLang: the longest prompt with its response. Unset, as long as the data needs."""
    max_batched_tokens: Count | None = None
    """For vLLM and SGLang: tokens in one pass. Unset, the engine's default."""
    eager: bool = False
    """Decodes without graphs."""
    prefix_caching: bool = True
    """For vLLM and SGLang: computes a shared prefix once. The cache is reset at every sync."""
    engine_options: dict[str, Any] = {}
    """Further arguments of vLLM or SGLang, by their Python names."""
    urls: Annotated[list[Text], BeforeValidator(_as_list)] = []
    """For SGLang: servers that are running already, one for each replica."""
    python: Text | None = None
    """For SGLang: the interpreter of the environment that has it. Unset, mindrl's own."""
    timeout: Positive = 3600.0
    """For vLLM and SGLang: seconds in which some sample must finish. Also for SGLang's start and requests."""
    retries: Whole = 2
    """For SGLang: further tries of a sample whose request failed or came back empty."""
    replay_routes: bool = False
    """Trains with the experts that vLLM or SGLang chose, or that saved rollouts hold."""
    sync: Sync = Sync()
    """How weights reach the sampler."""
    agreement: Agreement = Agreement()
    """How far the sampler's probabilities may be from the trainer's."""
    environment: EnvironmentSettings = EnvironmentSettings()
    """What answers the model's turns."""
    max_staleness: Whole = 0
    """The steps by which sampling may run ahead of training."""
    partial: bool = False
    """Lets an unfinished response pause for a sync, and go on under the new weights."""

    @property
    def uses_server(self) -> bool:
        return self.engine in ("vllm", "sglang")

    @property
    def shares_devices(self) -> bool:
        """Whether an engine takes turns with the actor, and so must sleep."""
        return self.uses_server and not (self.devices or self.urls)

    @property
    def keeps_weights_asleep(self) -> bool:
        return self.sync.interval > 1 or not self.sync.merge_lora

    @property
    def lags(self) -> bool:
        """Whether a sample may come from older weights than those that it trains."""
        has_copy = self.uses_server or bool(self.devices)
        return self.engine != "replay" and has_copy and (self.max_staleness > 0 or self.sync.interval > 1)


class Verifier(Section):
    name: Text
    """A built-in name, `module:function` or `file.py:function`."""
    weight: float = 1.0
    """Its factor in the sum that is the reward."""
    sources: list[str] | None = None
    """It scores only rows whose `data_source` is listed."""
    options: dict[str, Any] = {}
    """Further keyword arguments of the function."""


class Reward(Section):
    verifiers: Annotated[list[Verifier], BeforeValidator(_named_verifiers)] = [Verifier(name="math")]
    """Names, or mappings with `name`, `weight`, `sources` and `options`."""
    model_weight: float = 1.0
    """The factor of `reward_model`'s score."""
    truncated_reward: Literal["keep", "zero", "soft"] = "keep"
    """For responses that hit the length limit. `soft` is DAPO's overlong shaping."""
    overlong_buffer: Count | None = None
    """For `soft`: the penalty grows over this many last tokens. Unset, a fifth of `max_new_tokens`."""
    overlong_penalty: NonNegative = 1.0
    """For `soft`: the penalty at `max_new_tokens`."""
    missing_eos_penalty: NonNegative = 0.0
    """Subtracted from the reward of a response that did not stop by itself."""
    vary_flat_groups: bool = False
    """For rehearsals: adds made-up amounts to the rewards of a flat group, so that a random model gets a gradient."""
    timeout: Positive = 5.0
    """Seconds for one verifier on one sample, after which its process is replaced."""
    memory_mb: Count = 2048
    """Memory that a verifier's process may take beyond what it held once loaded (Linux)."""
    workers: Count | Auto = "auto"
    """Processes that run verifiers. `auto` is half the driver's cores, up to 32."""


class Importance(Section):
    correction: Literal["auto", "none", "truncate", "mask"] = "auto"
    """Weights the policy loss by trainer / sampler probability, clamped or masked. `auto` clamps if sampling lags."""
    level: Literal["token", "sequence"] = "token"
    """One ratio per token, or their product over the response."""
    low: NonNegative = 0.0
    """The ratio's lower bound."""
    high: Positive = 2.0
    """The ratio's upper bound."""


class Algorithm(Section):
    advantage_estimator: Text = "auto"
    """`grpo`, `dr_grpo`, `rloo`, `reinforce++`, `gae`, or your own. `auto` is `gae` in `ray_ppo`, else `grpo`."""
    policy_loss: Text = "ppo"
    """`ppo`, `gspo`, `cispo`, or your own."""
    normalize_by_std: bool = True
    """For `grpo`: divides by the group's standard deviation."""
    gamma: Fraction = 1.0
    """The discount of `gae` and `reinforce++`."""
    lam: Fraction = 0.95
    """GAE's lambda."""
    whiten_advantages: bool = True
    """For `gae` and `reinforce++`: zero mean and unit variance over the step's live tokens."""
    clip_low: NonNegative = 0.2
    """The ratio is clipped below at 1 - `clip_low`."""
    clip_high: NonNegative = 0.2
    """The ratio is clipped above at 1 + `clip_high`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """For `ppo`: bounds the ratio of tokens with a negative advantage."""
    kl_coef: NonNegative = 0.0
    """At 0 no reference model is loaded."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """How KL to the reference is estimated from each token."""
    kl_in: Literal["auto", "loss", "reward"] = "auto"
    """`auto` is `reward` in `ray_ppo` and for `reinforce++`, else `loss`."""
    kl_target: Positive | None = None
    """Makes `kl_coef` adaptive, steering the mean KL per token to this."""
    kl_horizon: Count = 10000
    """The samples over which the adaptive coefficient responds."""
    entropy_coef: float = 0.0
    """The weight of the entropy bonus."""
    loss_aggregation: Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"] = (
        "token-mean"
    )
    """How the losses of tokens become one number."""
    horizon: Count | None = None
    """The length that `seq-mean-token-sum-norm` divides by. Unset, `rollout.max_new_tokens`."""
    updates_per_step: Count = 1
    """Disjoint mini-batches in a step. Logged losses average the updates."""
    epochs: Count = 1
    """Passes over them."""
    dynamic_sampling_rounds: Count = 1
    """Above 1, groups of equal rewards are replaced by new prompts, in at most this many rounds of sampling."""
    importance: Importance = Importance()
    """Correction for a sampler that disagrees with the trainer."""


class Optimizer(Section):
    lr: NonNegative = 1e-6
    """AdamW's peak learning rate."""
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """Applies to matrices, not to norms and biases."""
    clip_grad: NonNegative = 1.0
    """The largest gradient norm. 0 is off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after warm-up. It changes with every update."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises to `lr`."""
    decay_steps: Count | None = None
    """The step by which it has fallen to `min_lr`. Unset, `run.steps`."""
    min_lr: NonNegative = 0.0
    """Where a falling schedule ends."""
    distributed: bool = True
    """Shards master weights and Adam state over the data parallel ranks."""
    swap_optimizer: bool = False
    """Keeps the optimizer's state on the host; Adam's moments visit the device one tensor at a time."""
    initial_loss_scale: Positive = 4096.0
    """For float16. The scale halves on overflow, and that update is skipped."""


class Recompute(Section):
    granularity: Literal["none", "full", "selective"] = "none"
    """Recomputes whole layers, or the `modules` of each, in the backward pass."""
    method: Literal["uniform", "block"] = "uniform"
    """For `full`: every run of `layers` layers, or only the first `layers` layers of each stage."""
    layers: Count = 1
    """See `method`."""
    modules: list[Literal["core_attn", "mlp", "moe"]] = ["core_attn"]
    """For `selective`."""


class Offload(Section):
    parameters: bool = False
    """Keeps the weights on the host while the role is idle."""
    gradients: bool = False
    """Frees the gradient buffers between updates."""
    optimizer: bool = False
    """Keeps the optimizer's state on the host between updates."""


class Moe(Section):
    balance_loss_coef: NonNegative = 0.0
    """Weight of the load-balancing loss. It depends on the micro-batch, and so on the layout."""
    bias_update_rate: NonNegative = 0.0
    """Moves a sigmoid router's bias towards even load after each update. 0 freezes it."""


class Lora(Section):
    rank: Whole = 0
    """Above 0, only low-rank adapters are trained."""
    alpha: Positive = 16.0
    """An adapter's output is scaled by `alpha / rank`."""
    targets: Annotated[list[Text], BeforeValidator(_as_list)] = []
    """Names of linear layers, in Hugging Face's or Megatron's terms. Empty is all of attention and dense MLPs."""
    path: Text | None = None
    """A PEFT adapter to start from. It sets the rank, alpha and targets."""

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.path)


class Role(Section):
    backend: Literal["megatron", "fsdp2"] = "megatron"
    """`fsdp2` takes any causal model of transformers. Other roles follow the actor unless they set it."""
    devices: Count | None = None
    """A pool of its own, out of `cluster.devices`. Unset, the actor takes the rest and other roles share it."""
    parallel: Parallel = Parallel()
    """A role that shares the actor's pool takes the actor's layout unless it has this section."""
    max_tokens_per_micro_batch: Count | Auto = "auto"
    """Over all TP and CP ranks, with a shared prefix counted once. A longer sample goes alone."""
    optimizer: Optimizer = Optimizer()
    """AdamW and its schedule."""
    recompute: Recompute = Recompute()
    """Activation checkpointing."""
    offload: Offload = Offload()
    """What leaves the device between phases."""
    freeze: Annotated[list[Text], BeforeValidator(_as_list)] = []
    """Patterns of Megatron or Hugging Face names, such as `*router*` or `model.layers.0.*`."""
    moe: Moe = Moe()
    """Load balancing."""
    lora: Lora = Lora()
    """Low-rank adapters."""


class OtherModelRole(Role):
    path: Text | None = None
    """The role's model. Unset: the reference is `model.path`, the critic is that with a new head, no reward model."""
    config: dict[str, Any] | None = None
    """As `model.config`, for the role's model."""


class Critic(OtherModelRole):
    value_clip: Positive | None = 0.2
    """The value loss is clipped at this distance from the old value. Unset is off."""
    warmup_steps: Whole = 0
    """First steps in which only the critic learns."""
    updates_per_step: Count | None = None
    """Unset, as the actor."""
    epochs: Count | None = None
    """Unset, as the actor."""


class Evaluation(Section):
    max_prompts: Count | None = None
    """Evaluates only this many first prompts of each set."""
    max_prompt_tokens: Count | None = None
    """Unset, `data.max_prompt_tokens`."""
    max_new_tokens: Count | None = None
    """Unset, `rollout.max_new_tokens`."""
    samples_per_prompt: Whole = 0
    """Above 0, also draws this many samples, k, for mean@k and pass@k."""
    temperature: Positive = 1.0
    """Of those samples."""
    top_k: Annotated[int, Field(ge=-1)] = 0
    """Of those samples."""
    top_p: TopP = 1.0
    """Of those samples."""
    min_p: Fraction = 0.0
    """Of those samples."""


class Kernels(Section):
    use_fused_rmsnorm: bool = True
    """The accelerator's own kernel. False takes the portable operator, which gives the same result."""
    use_fused_swiglu: bool = True
    """Likewise."""
    use_fused_rotary_pos_emb: bool = True
    """Likewise."""
    use_flash_attn: bool = True
    """Likewise, for attention over the packed stream."""
    use_fused_experts: bool = True
    """Likewise, for the experts' grouped products."""
    use_fused_moe_permute: bool = True
    """Likewise, for sorting tokens by expert, on Ascend."""
    use_fused_logprobs: bool = True
    """Likewise, for log-probs and entropy, on CUDA."""
    use_mc2: bool = False
    """On Ascend, fuses the products of sequence parallel layers with their collectives."""
    overlap_grad_reduce: bool = True
    """Sums gradients over data parallel ranks while the backward pass goes on."""
    overlap_expert_all_to_all: bool = True
    """In training, experts work on half of the tokens while the other half travels."""


class Cluster(Section):
    device: Text = "auto"
    """`cpu`, `cuda`, `npu`, `xpu`, or a plug-in's name. `auto` prefers an accelerator."""
    devices: Count | Auto = "auto"
    """For all pools. `auto` is every visible accelerator; on CPU, 1 process beside the roles' own pools."""
    devices_per_node: Count | Auto = "auto"
    """Puts this many of a pool's ranks on each node."""
    hardware: Annotated[Text | None, BeforeValidator(_as_text)] = None
    """What `mindrl plan` measures memory against: `a2`, `a3`, `h100`, `h200`, `cpu`, or a size in GB."""
    deterministic: bool = False
    """On an accelerator, trades speed for kernels and collectives that repeat bit for bit."""
    address: Text | None = None
    """An existing Ray cluster: `HOST:PORT` or `auto`."""
    env: dict[str, Annotated[str, BeforeValidator(_as_text)]] = {}
    """Environment variables, set in every worker."""
    no_shared_storage: bool = False
    """Each node has its own disk. Relative paths then start at the folder where the node's Ray was started."""
    hang_timeout: Positive = 1800.0
    """Seconds without progress on any rank, after which the workers count as hung."""
    cpu_gemm: Literal["auto", "onednn", "packed", "default"] = "auto"
    """Matrix multiplication on CPU. `packed` is oneDNN for sampling only. A resumed run keeps `auto`'s choice."""
    peak_tflops: Positive | Auto = "auto"
    """Of one device, for `perf/mfu`. `auto` is the measured rate of a large product, not the data sheet's."""


class Run(Section):
    dir: Text | None = None
    """The run's folder. Unset, `runs/<recipe name>`."""
    resume: Text = "auto"
    """`auto` (this folder's last checkpoint), `never`, or the path of a checkpoint or run."""
    steps: Count | None = None
    """Required. Raising it continues a finished run."""
    seed: Whole = 0
    """Of the data order and of sampling."""
    save_interval: Count | None = None
    """In steps. Unset, every 30 minutes. Always at the end."""
    keep_checkpoints: Count = 2
    """The newest to keep."""
    best_metric: Text | None = None
    """Also keeps the checkpoint at which this metric was best."""
    best_mode: Literal["max", "min"] = "max"
    """Which way is best."""
    eval_interval: Count | None = None
    """In steps. With `data.eval`, step 0 and the last step are always evaluated."""
    save_rollouts: bool = False
    """Writes each step's samples to `rollouts/`."""
    profile: Annotated[list[Count], BeforeValidator(_as_list)] = []
    """Writes a trace of these steps from every rank into `profiles/`."""
    max_restarts: Whole = 0
    """Times to restart from the last checkpoint after a worker has failed."""
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_as_list)] = []
    """Also sends the metrics to `tensorboard` or `wandb`."""
    wandb: dict[str, Any] = {}
    """Arguments of `wandb.init`, such as `project`."""


class Recipe(Section):
    stage: Literal["ray_grpo", "ray_ppo"] = "ray_grpo"
    """The training loop. `ray_ppo` has a critic."""
    model: Model
    data: Data = Data()
    rollout: Rollout = Rollout()
    reward: Reward = Reward()
    algorithm: Algorithm = Algorithm()
    actor: Role = Role()
    reference: OtherModelRole = OtherModelRole()
    critic: Critic = Critic()
    reward_model: OtherModelRole = OtherModelRole()
    eval: Evaluation = Evaluation()
    kernels: Kernels = Kernels()
    cluster: Cluster = Cluster()
    run: Run = Run()
    _provenance: Provenance = PrivateAttr(default_factory=Provenance)

    @model_validator(mode="after")
    def _fill_in(self) -> "Recipe":
        for role in (self.reference, self.critic, self.reward_model):
            if role.devices is None and "parallel" not in role.model_fields_set:
                role.parallel = self.actor.parallel
            if "backend" not in role.model_fields_set:
                role.backend = self.actor.backend
        return self

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    @property
    def samples_per_step(self) -> int:
        return self.rollout.prompts_per_step * self.rollout.samples_per_prompt

    @property
    def sampler(self) -> Role:
        backend = "megatron" if self.rollout.uses_server else self.actor.backend
        return Role(backend=backend, devices=self.rollout.devices, parallel=self.rollout.parallel)

    @property
    def reference_is_base(self) -> bool:
        """Whether the actor serves as the reference, with its adapters off."""
        return self.actor.lora.is_on and not (self.reference.path or self.reference.devices or self.reference.config)

    @property
    def estimator(self) -> str:
        name = self.algorithm.advantage_estimator
        return name if name != "auto" else "gae" if self.stage == "ray_ppo" else "grpo"

    @property
    def correction(self) -> str:
        chosen = self.algorithm.importance.correction
        return chosen if chosen != "auto" else "truncate" if self.rollout.lags else "none"

    @property
    def kl_in_reward(self) -> bool:
        if self.algorithm.kl_in == "auto":
            return self.stage == "ray_ppo" or self.estimator == "reinforce++"
        return self.algorithm.kl_in == "reward"

    @property
    def replays(self) -> bool:
        return self.rollout.engine == "replay"

    @property
    def eval_sets(self) -> dict[str, str]:
        """Files by name; a lone file has the empty name."""
        if self.data.eval is None and self.data.train and any((self.data.split or [])[1:2]):
            return {"": self.data.train}
        return {"": self.data.eval} if isinstance(self.data.eval, str) else self.data.eval or {}

    def roles(self, training: bool = True) -> dict[str, Role]:
        """The roles that hold a model in this run."""
        roles: dict[str, Role] = {"actor": self.actor}
        if training and self.algorithm.kl_coef > 0 and not self.reference_is_base:
            roles["reference"] = self.reference
        if training and self.stage == "ray_ppo":
            roles["critic"] = self.critic
        if self.reward_model.path and not (self.replays and not self.eval_sets):
            roles["reward_model"] = self.reward_model
        if (training or self.rollout.uses_server) and self.rollout.devices and not self.replays:
            roles["sampler"] = self.sampler
        return roles
