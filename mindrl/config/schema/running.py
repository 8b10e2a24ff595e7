"""Where a run takes place, and what it leaves."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from mindrl.config.schema.base import (
    Auto,
    Count,
    Positive,
    Section,
    Text,
    Whole,
    as_list,
    as_text,
)

NATIVE_SAMPLER_SWITCHES = ("use_fused_add_rmsnorm", "use_fused_kv_write", "use_paged_attention", "use_fused_sampling")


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
    """Likewise, for the output layer, log-probs and entropy."""
    use_fused_wgrad: bool = True
    """Likewise, for accumulating weight gradients in fp32 inside the matmul."""
    use_fused_add_rmsnorm: bool = True
    """Likewise, for the native sampler's residual add with the norm after it."""
    use_fused_kv_write: bool = True
    """Likewise, for its QK-norm, rotary embedding and write to the KV cache."""
    use_paged_attention: bool = True
    """Likewise, for its decoding attention. Graphs need it."""
    use_fused_sampling: bool = True
    """Likewise, for its drawing of tokens, on CUDA."""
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
    hardware: Annotated[Text | None, BeforeValidator(as_text)] = None
    """What `mindrl plan` measures memory against: `a2`, `a3`, `h100`, `h200`, `cpu`, or a size in GB."""
    deterministic: bool = False
    """On an accelerator, trades speed for kernels and collectives that repeat bit for bit."""
    address: Text | None = None
    """An existing Ray cluster: `HOST:PORT` or `auto`."""
    env: dict[str, Annotated[str, BeforeValidator(as_text)]] = {}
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
    profile: Annotated[list[Count], BeforeValidator(as_list)] = []
    """Writes a trace of these steps from every rank into `profiles/`."""
    max_restarts: Whole = 0
    """Times to restart from the last checkpoint after a worker has failed."""
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)] = []
    """Also sends the metrics to `tensorboard` or `wandb`. One that fails is dropped with a warning."""
    wandb: dict[str, Any] = {}
    """Arguments of `wandb.init`, such as `project`."""
