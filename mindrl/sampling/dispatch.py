"""Which replica gets which request, and when. The driver decides that, or for `rollout.urls` the rank that has them."""

import math
from collections import Counter
from collections.abc import Iterable

from mindrl.protocol.requests import Request

# A replica holds this much more than it decodes at a time, so that a freed place is filled with no word from outside.
_QUEUED_SHARE = 0.25
_MOST_GROUPS_REMEMBERED = 2**16


class Dispatcher:
    """Holds groups back, in their order, until a replica has room, and then gives each to the least loaded one.

    A group stays together: its later requests go at once to the replica that has its prefix in the cache. Without
    `max_sequences` there is always room, so that where a request goes does not depend on when others finish.
    """

    def __init__(self, replicas: int, max_sequences: int | None) -> None:
        self.max_sequences = max_sequences or math.inf
        self.capacity = self.max_sequences * (1 + _QUEUED_SHARE)
        # The unfinished samples of each replica.
        self.loads = [0] * replicas
        # The same by group, with the group that came last at the end.
        self._held = [Counter[int]() for _ in range(replicas)]
        # The replica and the group that it has been asked to give up.
        self._moving: tuple[int, int] | None = None
        # The replicas that take requests.
        self.in_service = set(range(replicas))
        # The requests of each group that has no replica yet.
        self._waiting: dict[int, list[Request]] = {}
        self._replica_of_group: dict[int, int] = {}

    def deal(self, requests: Iterable[Request] = ()) -> list[tuple[int, Request]]:
        """Queue `requests`, and return those, new or earlier, that can start now, each after its replica."""
        dealt = []
        for request in requests:
            if request.replica is not None:
                dealt.append(self._give(request, request.replica % len(self.loads)))
            elif self._replica_of_group.get(request.group) in self.in_service:
                dealt.append(self._give(request, self._replica_of_group[request.group]))
            else:
                self._waiting.setdefault(request.group, []).append(request)
        while self._waiting and self.in_service:
            load, replica = min((self.loads[replica], replica) for replica in self.in_service)
            if load >= self.capacity:
                break
            group = next(iter(self._waiting))
            dealt += [self._give(request, replica) for request in self._waiting.pop(group)]
            self._remember(group, replica)
        return dealt

    def _give(self, request: Request, replica: int) -> tuple[int, Request]:
        self.loads[replica] += request.count
        self._held[replica][request.group] += request.count
        return replica, request

    def _remember(self, group: int, replica: int) -> None:
        self._replica_of_group[group] = replica
        if len(self._replica_of_group) > _MOST_GROUPS_REMEMBERED:
            del self._replica_of_group[next(iter(self._replica_of_group))]

    def finish(self, replica: int, group: int) -> None:
        """Count one sample of a replica as ended, or paused."""
        self.loads[replica] -= 1
        held = self._held[replica]
        held[group] -= 1
        if not held[group]:
            del held[group]
            if self._moving == (replica, group):
                self._moving = None

    def group_to_move(self) -> tuple[int, int] | None:
        """A replica that has a queue, and its newest group, if another replica could run all of that at once.

        The caller is to have that group paused there. When it is asked for again, it goes to the least loaded replica.
        """
        if self._moving or self._waiting or not self.in_service:
            return None
        least = min(self.loads[replica] for replica in self.in_service)
        queueing = [replica for replica in self.in_service if self.loads[replica] > self.max_sequences]
        for replica in sorted(queueing, key=self.loads.__getitem__, reverse=True):
            held = self._held[replica]
            group = next(reversed(held))
            is_free_to_go = len(held) > 1 and self._replica_of_group.get(group) == replica
            if is_free_to_go and (least == 0 or least + held[group] <= self.max_sequences):
                del self._replica_of_group[group]
                self._moving = replica, group
                break
        return self._moving

    def withdraw(self) -> list[Request]:
        """Take back the requests that have no replica yet."""
        waiting, self._waiting = self._waiting, {}
        return [request for requests in waiting.values() for request in requests]

    def forget_groups(self) -> None:
        """Let every group go to any replica again, as when the prefix caches have been emptied."""
        self._replica_of_group.clear()
