"""The driver's side of sampling with the trainer's own model code."""

from mindrl.rollout.requests import Request, Response, SamplingSettings
from mindrl.training.role import RoleHandle

# Replicas hand in what they have finished this often, so that scoring overlaps with sampling.
_PASSES_PER_CALL = 16


class NativeEngine:
    def __init__(self, actor: RoleHandle, sampler: RoleHandle | None) -> None:
        self.actor, self.sampler = actor, sampler or actor
        self.version, self.outstanding = -1, 0

    def load_weights(self, version: int) -> None:
        if self.sampler is not self.actor and version != self.version:
            for layer in (None, *range(self.actor.spec.model.shape.layers)):
                # The buckets go from worker to worker; the driver holds only handles.
                exported = self.actor.everywhere("export_weights", layer)
                self.sampler.everywhere("import_weights", layer, *exported.handles()).result()
        self.version = version

    def submit(self, requests: list[Request], settings: SamplingSettings) -> None:
        # Decoding has no sequence to split, so context parallel ranks serve as further replicas.
        cp = self.sampler.parallel.cp
        replicas = self.sampler.dp * cp
        shares = [requests[replica::replicas] for replica in range(replicas)]
        self.sampler.scatter("start_sampling", shares, settings, self.sampler.budget // cp).result()
        self.outstanding += sum(request.count for request in requests)

    def collect(self) -> list[Response]:
        responses: list[Response] = []
        while self.outstanding and not responses:
            responses = [one for part in self.sampler.everywhere("sample", _PASSES_PER_CALL).result() for one in part]
            self.outstanding -= len(responses)
            if not self.outstanding:
                self.sampler.everywhere("stop_sampling").result()
        return responses
