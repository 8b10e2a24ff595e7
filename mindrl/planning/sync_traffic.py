"""What a recipe's weight sync will move, from the routes that a run would take."""

from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.shape import ModelShape
from mindrl.config.schema import Recipe, Rollout
from mindrl.planning.sync_blocks import engine_blocks, trainer_blocks
from mindrl.planning.sync_routes import Routes, route_sync


def planned_routes(recipe: Recipe, model: ModelConfig, actor_devices: int, width: int) -> Routes:
    """The routes of a sync of all the weights, each of `width` bytes, to a sampler that has its own copy."""
    rollout = recipe.rollout
    devices = rollout.devices or actor_devices
    if rollout.uses_server:
        wants = engine_blocks(model, rollout, devices)
    else:
        wants = trainer_blocks(model, recipe.sampler, devices)
    offers = trainer_blocks(model, recipe.actor, actor_devices)
    bucket = int(rollout.sync.bucket_mb * 2**20)
    return route_sync(model, offers, wants, is_colocated=not rollout.devices, width=width, bucket=bucket)


def whole_expert_warnings(rollout: Rollout, shape: ModelShape) -> list[str]:
    """A warning if vLLM or SGLang cuts its experts by TP, since its loader takes only whole ones."""
    tp, ep = rollout.parallel.tp, rollout.parallel.ep
    if not rollout.uses_server or rollout.urls or not shape.experts or ep >= tp:
        return []
    remedy = f"set rollout.parallel.ep={tp}"
    if shape.experts.count % tp:
        remedy = f"choose a tp that divides the {shape.experts.count} experts, and set ep to the same"
    return [
        f"rollout.parallel: with tp={tp} and ep={ep}, each sync brings every rank of {rollout.engine} whole experts, "
        f"of which it keeps 1/{tp // ep}; {remedy}"
    ]
