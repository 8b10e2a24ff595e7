"""The schedule of a weight sync: each receiver's buckets, and the rounds in which their pieces travel."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from mindrl.planning.sync_routes import Order, Piece, Routes
from mindrl.protocol.weight_sync import RankPlan, Round

# Tensors that an engine fuses share a bucket: SGLang needs that of the first pair, and vLLM would keep them anyway.
_FUSED = re.compile(r"(q_a_proj|kv_a_proj_with_mqa)|(\b[qkv]_proj\.(?:weight|bias))|(gate_proj|up_proj|\bw[13]\b)")
_LAYER = re.compile(r".*?\.\d+\.")
# Its multiples, modulo 1, spread evenly in any run of them. So do the first layers of teams that share a sender.
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# The names of tensors that stay together, and their bytes.
_Unit = tuple[list[str], int]


def _layer_and_unit(name: str) -> tuple[str, str]:
    """Two keys: one for all tensors of a layer, and one for all that an engine fuses into one."""
    layer = _LAYER.match(name)
    return layer[0] if layer else name, _FUSED.sub(lambda match: f"<{match.lastindex}>", name)


def _layers(order: Order, keys: Mapping[str, tuple[str, str]]) -> list[list[_Unit]]:
    """An order's tensors, by layer and then by fused unit."""
    layers: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in order.pieces:
        layer, unit = keys[name]
        layers[layer][unit].append(name)
    return [
        [(names, sum(piece.size for name in names for _, piece in order.pieces[name])) for names in units.values()]
        for units in layers.values()
    ]


def _buckets(layers: list[list[_Unit]], first: int, limit: int) -> list[list[str]]:
    """The tensors' names, in buckets of up to `limit` bytes, from layer `first` round to the one before it."""
    buckets: list[list[str]] = []
    held = 0
    for layer in layers[first:] + layers[:first]:
        for names, size in layer:
            if not buckets or held + size > limit:
                buckets.append([])
                held = 0
            buckets[-1] += names
            held += size
    return buckets


class _Team:
    """Receivers that finish each bucket in the same round.

    An engine's TP ranks load a bucket together. One that waited there for a peer would never join the later round that
    the peer still needs.
    """

    def __init__(self, routes: Routes, plans: list[RankPlan], numbers: dict[int, int]) -> None:
        """`numbers` gives each of its receivers' index in `plans`."""
        self.routes, self.plans, self.numbers = routes, plans, numbers
        self.bucket_count = max(len(plans[number].buckets) for number in numbers.values())
        for number in numbers.values():
            buckets = plans[number].buckets
            buckets += [{} for _ in range(self.bucket_count - len(buckets))]
        self.complete = 0
        # For each receiver, the pieces of its present bucket that have no round yet, each after its sender.
        self.waiting = self._start_bucket()

    @property
    def is_done(self) -> bool:
        return self.complete == self.bucket_count

    def _start_bucket(self) -> dict[int, list[tuple[int, Piece]]]:
        if self.is_done:
            return {}
        waiting: dict[int, list[tuple[int, Piece]]] = {}
        for receiver, number in self.numbers.items():
            plan, pieces = self.plans[number], self.routes.orders[receiver].pieces
            senders = self.routes.senders[receiver]
            travelling = waiting[number] = []
            for name in plan.buckets[self.complete]:
                for holders, piece in pieces[name]:
                    if senders[holders] == number:
                        plan.local.setdefault(name, []).append(piece)
                    else:
                        travelling.append((senders[holders], piece))
        return waiting

    def fill_round(self, rounds: list[Round], room_to_send: list[int]) -> None:
        """Put as many pieces into all ranks' `rounds` as the senders and the receivers have room for."""
        room_to_receive = dict.fromkeys(self.numbers.values(), self.routes.chunk)
        while not self.is_done:
            for number, travelling in self.waiting.items():
                receives, room = rounds[number].receives, room_to_receive[number]
                left = []
                for transfer in travelling:
                    sender, piece = transfer
                    size = piece.size
                    if size > room or size > room_to_send[sender]:
                        left.append(transfer)
                        continue
                    if sender not in receives:
                        receives[sender] = rounds[sender].sends[number] = []
                    receives[sender].append(piece)
                    room -= size
                    room_to_send[sender] -= size
                self.waiting[number], room_to_receive[number] = left, room
            if any(self.waiting.values()):
                break
            self.complete += 1
            self.waiting = self._start_bucket()
        for number in self.numbers.values():
            rounds[number].complete = self.complete


def plan_sync(routes: Routes, shapes: Mapping[str, tuple[int, ...]], limit: int, team_size: int) -> list[RankPlan]:
    """Each rank's plan: the actor's ranks first, and then those of a sampler that is not colocated.

    A receiver's buckets have up to `limit` bytes, unless one fused layer is larger. Each `team_size` receivers in a row
    go through theirs together. The teams start at different layers, so that all pipeline stages send at once.
    """
    first_receiver = 0 if routes.is_colocated else len(routes.sent)
    plans = [RankPlan() for _ in range(first_receiver + len(routes.orders))]
    keys = {name: _layer_and_unit(name) for name in shapes}
    layers_of = cache(lambda order: _layers(order, keys))
    team_count = len(routes.orders) // team_size
    teams = []
    for team in range(team_count):
        numbers = {receiver: first_receiver + receiver for receiver in range(team * team_size, (team + 1) * team_size)}
        for receiver, number in numbers.items():
            layers = layers_of(routes.orders[receiver])
            buckets = _buckets(layers, int(team * _GOLDEN_RATIO % 1 * len(layers)), limit)
            plans[number].buckets = [{name: shapes[name] for name in names} for names in buckets]
        teams.append(_Team(routes, plans, numbers))

    while not all(team.is_done for team in teams):
        rounds = [Round() for _ in plans]
        room_to_send = [routes.chunk] * len(routes.sent)
        # Those that are furthest behind choose first.
        for one in sorted(teams, key=lambda team: team.complete - team.bucket_count):
            one.fill_round(rounds, room_to_send)
        for plan, own in zip(plans, rounds, strict=True):
            plan.rounds.append(own)
    return plans
