"""Moves episodes between the engine and their environments. One thread at a time is in here."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from mindrl.rollout.engine import RolloutEngine
from mindrl.rollout.episode import Episode
from mindrl.rollout.requests import Request, Response
from mindrl.rollout.turns import Turns


class Scheduler:
    def __init__(self, engine: RolloutEngine, turns: Turns | None, on_end: Callable[[Episode], None]) -> None:
        self.engine, self.turns, self.on_end = engine, turns, on_end
        self.waiting: list[Episode] = []
        self.running: dict[tuple[int, int], Episode] = {}
        # Batches that depend on the environments' timing would round differently from run to run.
        self.in_lockstep = engine.config.engine == "native" and not engine.config.max_staleness

    def launch(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            if self.turns:
                self.turns.reset(episode)
            else:
                self.waiting.append(episode)

    def finish(self, episodes: Sequence[Episode]) -> None:
        pending = list(episodes)
        while pending := [episode for episode in pending if not episode.finish]:
            self._advance()

    def load_weights(self, version: int) -> None:
        if version != self.engine.version:
            self._take(self.engine.pause() if self.engine.config.partial else [])
            while self.running:
                self._take(self.engine.collect())
        if version != self.engine.version or self.engine.asleep:
            self.engine.load_weights(version)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Go on with what has been launched while the block runs."""
        stop = threading.Event()

        def work() -> None:
            while not stop.is_set() and (self.waiting or self.running or (self.turns and self.turns.busy)):
                self._advance()

        with ThreadPoolExecutor(1) as thread:
            working = thread.submit(work)
            try:
                yield
            finally:
                stop.set()
        working.result()

    def _advance(self) -> None:
        if self.turns:
            for episode in self.turns.answered(patient=not self.running and (self.in_lockstep or not self.waiting)):
                self._pass_on(episode)
        if not (self.in_lockstep and (self.running or (self.turns and self.turns.busy))):
            self._admit()
        if self.running:
            self._take(self.engine.collect())

    def _pass_on(self, episode: Episode) -> None:
        if episode.finish:
            self.on_end(episode)
        else:
            self.waiting.append(episode)

    def _admit(self) -> None:
        chosen, self.waiting = sorted(self.waiting, key=lambda episode: (episode.ticket, episode.position)), []
        requests: list[Request] = []
        for episode in chosen:
            self.running[episode.ticket, episode.position] = episode
            tokens, last = episode.tokens(), requests[-1] if requests else None
            if (
                last
                and last.prompt_ids is tokens
                and (last.group, last.positions.stop) == (episode.ticket, episode.position)
            ):
                requests[-1] = replace(last, count=last.count + 1)
            else:
                requests.append(episode.request(tokens))
        if requests:
            self.engine.submit(requests)

    def _take(self, responses: Sequence[Response]) -> None:
        for response in responses:
            episode = self.running.pop((response.group, response.position))
            episode.add_response(response, self.engine.version or 0)
            if response.finish == "stop" and episode.environment is not None and self.turns:
                self.turns.step(episode)
                continue
            if response.finish != "paused" or episode.room <= 0:
                episode.finish = "stop" if response.finish == "stop" else "length"
            self._pass_on(episode)
