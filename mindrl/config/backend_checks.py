"""What each training backend can be asked for."""

from collections.abc import Iterator

from mindrl.config.schema import Recipe
from mindrl.roles import Role


def backend_rules(recipe: Recipe, training: bool) -> Iterator[tuple[object, str]]:
    """(whether it is broken, the message)"""
    for name, role in recipe.roles(training).items():
        key, parallel, trains = name.section, role.parallel, training and name.is_trained
        if role.backend == "fsdp2":
            unsplit = parallel.tp == parallel.pp == parallel.vpp == parallel.etp == 1 and not parallel.layers
            yield not unsplit, f"{key}.parallel: fsdp2 takes cp and ep only; tp, pp and etp need the megatron backend"
            yield role.recompute.granularity == "selective", f"{key}.recompute: fsdp2 recomputes whole layers; use full"
            yield role.moe.balance_loss_coef, f"{key}.moe.balance_loss_coef needs the megatron backend"
            yield (
                name is Role.ACTOR and recipe.rollout.replay_routes,
                "rollout.replay_routes needs the megatron backend",
            )
        if trains and (role.backend == "fsdp2" or role.lora.is_on):
            what = "LoRA" if role.lora.is_on else "fsdp2"
            yield recipe.model.dtype == "float16", f"{what} has no loss scaling for float16; set model.dtype=bfloat16"
            yield role.moe.bias_update_rate, f"{key}.moe.bias_update_rate does not go with {what}"
