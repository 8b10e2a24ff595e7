"""The driver's traffic with the sampler's replicas. Each runs by itself, and is heard by itself."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.schema import Rollout
from mindrl.errors import WorkerError
from mindrl.protocol.calls import Pending, Remote
from mindrl.protocol.requests import Request, Response
from mindrl.protocol.sampler import NATIVE_SAMPLER, Sampler
from mindrl.roles import Role
from mindrl.sampling.dispatch import Dispatcher

_PATIENCE_SECONDS = 0.05
# The ranks that return no responses are called this often, since their peers would wait for ever for one that failed.
_WATCH_SECONDS = 1.0


@dataclass(eq=False)
class PeerGroup:
    """The ranks that step together, and so fail together: a replica's, or those of replicas that share experts."""

    # The ranks of each replica, by its number. The first of them returns the responses.
    replicas: dict[int, list[int]]
    # When its other ranks were last called.
    watch_time: float = 0.0

    @property
    def ranks(self) -> list[int]:
        """Those of all its replicas, in order."""
        return sorted(rank for ranks in self.replicas.values() for rank in ranks)


def peer_groups(config: Rollout, sampler: RoleHandle) -> list[PeerGroup]:
    """The sampler's ranks, by replica and by who steps with whom."""
    if config.urls:  # rank 0 speaks to all of the servers, and chooses among them
        return [PeerGroup({0: [0]})]
    parallel, size = sampler.parallel, sampler.workers.size
    groups: dict[int, PeerGroup] = defaultdict(lambda: PeerGroup({}))
    for rank in range(size):
        if config.uses_server:
            replica, group = rank // (parallel.tp * parallel.pp), rank // config.ranks_in_step
        else:
            # Decoding has no sequence to split, so context parallel ranks serve as further replicas.
            replica = rank % (size // parallel.pp) // parallel.tp
            group = 0 if parallel.ep > 1 else replica
        groups[group].replicas.setdefault(replica, []).append(rank)
    return list(groups.values())


class _Call(NamedTuple):
    pending: Pending[Any]
    peers: PeerGroup
    # What has only one `sample` call out at a time: a replica's number, or a group for the watch on its other ranks.
    polled: int | PeerGroup | None


class Replicas:
    """Gives requests to the replicas that have room, and gathers their responses in whatever order they come.

    When ranks fail, `on_failure` is called with their group and the error. Unless it raises, the group is out of
    service until `serve_with_all`, and its samples come back as `paused`, with no tokens.
    """

    def __init__(
        self, config: Rollout, sampler: RoleHandle, on_failure: Callable[[PeerGroup, WorkerError], None]
    ) -> None:
        self.groups, self.on_failure = peer_groups(config, sampler), on_failure
        self.serving = list(self.groups)
        self.count = sum(len(peers.replicas) for peers in self.groups)
        # Whether they have had requests since `start_afresh`.
        self.are_in_use = False
        self._remote = Remote[Any](sampler.workers, Role.SAMPLER if config.uses_server else NATIVE_SAMPLER)
        # A synchronous native run repeats bit for bit, so no request's place may depend on timing. The rank that speaks
        # to `urls` takes no calls while it trains.
        deals_all_at_once = config.urls or not (config.uses_server or config.max_staleness)
        self._dispatcher = Dispatcher(self.count, None if deals_all_at_once else sampler.max_sequences)
        # The replica that has each (group, position).
        self._places: dict[tuple[int, int], int] = {}
        # The oldest first.
        self._calls: list[_Call] = []
        self._received: list[Response] = []

    def submit(self, requests: list[Request]) -> None:
        """Queue requests, and send off those that there is room for. It waits for no rank."""
        shares: dict[int, list[Request]] = defaultdict(list)
        for replica, request in self._dispatcher.deal(requests):
            shares[replica].append(request)
            self._places.update({(request.group, position): replica for position in request.positions})
        if not shares:
            return
        for peers in list(self.serving):
            # The first call goes to all, since the native sampler's ranks may have to gather their weights together.
            if not self.are_in_use or not shares.keys().isdisjoint(peers.replicas):
                own = {rank: (shares.get(replica, []),) for replica, ranks in peers.replicas.items() for rank in ranks}
                self._send(peers, Sampler.start_sampling, own)
        self.are_in_use = True

    def collect(self) -> list[Response]:
        """What has finished on any replica, after a short wait at most. The room that this leaves is filled first."""
        self._move_a_group()
        self._poll()
        self._wait()
        self.submit([])
        return self._take_received()

    def withdraw(self) -> list[Response]:
        """The samples that no replica has, as `paused`; and any response that has come since the last `collect`."""
        for request in self._dispatcher.withdraw():
            self._received += [Response.not_begun(request.group, position) for position in request.positions]
        return self._take_received()

    def pause(self) -> list[Response]:
        """Every response, as far as it has got."""
        self.call_all(Sampler.pause)
        return self.withdraw()

    def rest(self) -> None:
        """With no request out, wait until every replica's loop rests."""
        self.call_all(Sampler.stop_sampling)

    def start_afresh(self) -> None:
        """Forget which group was on which replica."""
        self._dispatcher.forget_groups()
        self.are_in_use = False

    def serve_with_all(self) -> None:
        """Take the groups that failed back into service, once they have been replaced."""
        self.serving = list(self.groups)
        self._dispatcher.in_service.update(range(self.count))

    def call_all(self, method: Callable[[Any], Any]) -> None:
        """Call a method on every rank that is in service, and wait until no call is out."""
        for peers in list(self.serving):
            self._send(peers, method, dict.fromkeys(peers.ranks, ()))
        while self._calls:
            self._wait()

    def _take_received(self) -> list[Response]:
        received, self._received = self._received, []
        return received

    def _send(
        self,
        peers: PeerGroup,
        method: Callable[..., Any],
        arguments: Mapping[int, tuple[Any, ...]],
        polled: int | PeerGroup | None = None,
    ) -> None:
        try:
            self._calls.append(_Call(self._remote.call_some(method, arguments), peers, polled))
        except WorkerError as error:  # from a rank in this process
            self._lose(peers, error)

    def _move_a_group(self) -> None:
        """Once all is dealt, a replica may still have a queue while another has room."""
        if move := self._dispatcher.group_to_move():
            replica, group = move
            peers = next(peers for peers in self.serving if replica in peers.replicas)
            self._send(peers, Sampler.pause_group, dict.fromkeys(peers.ranks, (group,)))

    def _poll(self) -> None:
        """See that a `sample` call is out to the first rank of each busy replica, and now and then to its peers."""
        polled, now = {call.polled for call in self._calls}, time.monotonic()
        for peers in list(self.serving):
            busy = {replica: ranks[0] for replica, ranks in peers.replicas.items() if self._dispatcher.loads[replica]}
            for replica in busy.keys() - polled:
                self._send(peers, Sampler.sample, {busy[replica]: ()}, replica)
            if busy and peers not in polled and now - peers.watch_time > _WATCH_SECONDS:
                peers.watch_time = now
                if others := set(peers.ranks) - set(busy.values()):
                    self._send(peers, Sampler.sample, dict.fromkeys(others, ()), peers)

    def _wait(self) -> None:
        """Take the results of the calls that have ended, after a short wait for the first."""
        calls = self._calls
        ended = set(self._remote.workers.wait_any([call.pending for call in calls], _PATIENCE_SECONDS))
        self._calls = [call for index, call in enumerate(calls) if index not in ended]
        for index in sorted(ended):
            if calls[index].peers in self.serving:
                self._take(calls[index])

    def _take(self, call: _Call) -> None:
        try:
            by_rank = call.pending.result()
        except WorkerError as error:
            self._lose(call.peers, error)
            return
        for response in (response for responses in by_rank if responses for response in responses):
            self._received.append(response)
            replica = self._places.pop((response.group, response.position), None)
            if replica is not None:  # the engine refuses any other
                self._dispatcher.finish(replica, response.group)

    def _first_cause(self, peers: PeerGroup, error: WorkerError) -> WorkerError:
        """The rank that was called may only have lost its connection to a peer, which then knows better."""
        try:
            if len(peers.ranks) > 1:
                self._remote.call_some(Sampler.sample, dict.fromkeys(peers.ranks, ())).result()
        except WorkerError as cause:
            return cause
        return error

    def _lose(self, peers: PeerGroup, error: WorkerError) -> None:
        self.on_failure(peers, self._first_cause(peers, error))
        self.serving.remove(peers)
        self._dispatcher.in_service.difference_update(peers.replicas)
        self._calls = [call for call in self._calls if call.peers is not peers]
        for place, replica in list(self._places.items()):
            if replica in peers.replicas:
                del self._places[place]
                self._dispatcher.finish(replica, place[0])
                self._received.append(Response.not_begun(*place))
