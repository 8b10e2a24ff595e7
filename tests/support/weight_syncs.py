"""Sets up the two sides of a weight sync on forked ranks, without a run."""

from checkpoint_convert.model_config import read_model_config
from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.schema import Parallel, RoleConfig
from mindrl.protocol.calls import on_workers, wait_for_all
from mindrl.protocol.specs import EngineSpec, Weights
from mindrl.protocol.worker import WorkerInterface


class Files:
    """A cluster, as far as `WeightSync` needs one."""

    def __init__(self, folder):
        self.paths = (str(folder / f"store-{index}") for index in range(1000))

    def rendezvous(self, workers):
        return next(self.paths)


def role(backend="megatron", **sizes):
    return RoleConfig(backend=backend, parallel=Parallel(**sizes))


def spec_for(folder, config, dtype, is_actor):
    model = read_model_config(folder)
    if not model.shape.experts:  # so that the same processes serve every family
        config = config.model_copy(update={"parallel": config.parallel.model_copy(update={"ep": 1, "etp": 1})})
    return EngineSpec(config, model, Weights(str(folder), model) if is_actor else None, dtype, False, 1.0)


def add_engine(role, spec, workers):
    wait_for_all([on_workers(workers).call(WorkerInterface.add_engine, role, spec)])
    return RoleHandle(role, spec, workers)
