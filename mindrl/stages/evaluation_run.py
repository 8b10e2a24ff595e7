"""`mindrl eval`: one evaluation, with no training around it."""

import logging
from contextlib import ExitStack
from pathlib import Path

from mindrl.cluster.connect import connect
from mindrl.config.schema import Recipe
from mindrl.reporting.metrics import Metrics
from mindrl.stages.evaluation import evaluate_sets
from mindrl.stages.generation import Generator
from mindrl.stages.inputs import Inputs
from mindrl.stages.roles import locate_all, start_roles
from mindrl.training.checkpoints import RunState, find_checkpoint, read_state

log = logging.getLogger("mindrl")


def run_evaluation(recipe: Recipe) -> Metrics:
    with ExitStack() as stack:
        inputs = Inputs(recipe, False, stack)
        cluster, device, pools = connect(recipe, inputs.roles, stack)
        checkpoint = (
            None if recipe.run.resume in ("auto", "never") else find_checkpoint(Path(recipe.run.resume).expanduser())
        )
        inputs.read_models()
        inputs.read_prompts()
        log.info("evaluating %s", checkpoint or recipe.model.path)
        state, weights = read_state(checkpoint) if checkpoint else RunState(), locate_all(inputs, cluster, checkpoint)
        roles = start_roles(inputs, cluster, device, pools, weights, state, checkpoint, training=False)
        generator = Generator(inputs, roles, cluster)
        generator.load_weights(0, {})
        return evaluate_sets(generator)
