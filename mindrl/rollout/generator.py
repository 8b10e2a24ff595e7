"""Prompts in, rewarded samples out, for training and for evaluation."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

from mindrl.cluster.interface import Cluster
from mindrl.cluster.role_handle import RoleHandle, worker_groups
from mindrl.config.schema import Evaluation, Rollout
from mindrl.data.sample import Prompt, Sample
from mindrl.inputs.inputs import Inputs
from mindrl.protocol.calls import on_workers, wait_for_all
from mindrl.protocol.requests import Request, Response, SamplingSettings
from mindrl.protocol.worker import WorkerInterface
from mindrl.reporting.metrics import Metrics, timed
from mindrl.roles import Role
from mindrl.rollout.agreement import probe
from mindrl.rollout.engine import RolloutEngine
from mindrl.rollout.episode import Episode
from mindrl.rollout.reward import RewardManager
from mindrl.rollout.turns import Turns


class Generator:
    """Moves episodes between the engine and their environments, until they end. One thread at a time is in here."""

    def __init__(self, inputs: Inputs, roles: Mapping[Role, RoleHandle], cluster: Cluster) -> None:
        assert inputs.prompts
        recipe, task = inputs.recipe, inputs.task
        self.inputs, self.roles, self.config, self.prompts = inputs, roles, recipe.rollout, inputs.prompts
        self.engine = RolloutEngine(self.config, roles[Role.ACTOR], roles.get(Role.SAMPLER), cluster)
        self.rewards = RewardManager(recipe, self.prompts.tokenizer, task.scorer, roles.get(Role.REWARD_MODEL))
        self.turns: Turns | None = None
        if task.environment:
            os.chdir(task.environment_folder)
            settings, tokenizer = self.config.environment, self.prompts.tokenizer
            self.turns = Turns(task.environment, settings, tokenizer, recipe.data, inputs.hide_secrets)
        # Episodes that are ready for the engine, and those that it has, by (ticket, position).
        self._waiting: list[Episode] = []
        self._running: dict[tuple[int, int], Episode] = {}
        self._tickets, self._sync_count = count(), 0
        # Batches that depend on the environments' timing would round differently from run to run.
        self._in_lockstep = self.config.engine == "native" and not self.config.max_staleness

    def settings(self, max_new_tokens: int | None, section: Rollout | Evaluation | None) -> SamplingSettings:
        """With the temperature and the filters of a recipe's `section`, or greedy without one."""
        limit = max_new_tokens or self.config.max_new_tokens or 0
        stop_ids = frozenset(self.prompts.tokenizer.stop_ids)
        if section is None:
            return SamplingSettings(limit, stop_ids, temperature=0.0)
        return SamplingSettings(limit, stop_ids, section.temperature, section.top_k, section.top_p, section.min_p)

    def launch(
        self, prompts: Mapping[int, Prompt], group_size: int, settings: SamplingSettings, seed: tuple[int, ...]
    ) -> list[Episode]:
        """Queue `group_size` episodes of each prompt, whose key numbers its group. `finish` gives their samples."""
        episodes = [
            Episode(prompt, group, position, settings, (*seed, group), ticket, self.inputs.max_model_len)
            for (group, prompt), ticket in zip(prompts.items(), self._tickets, strict=False)
            for position in range(group_size)
        ]
        for episode in episodes:
            if self.turns:
                self.turns.reset(episode)
            else:
                self._waiting.append(episode)
        return episodes

    def finish(self, episodes: Sequence[Episode], metrics: Metrics, for_training: bool) -> list[Sample]:
        """Generate until these episodes have ended, and return their samples in order, with rewards."""
        with timed(metrics, "rollout"):
            unfinished = list(episodes)
            while unfinished := [episode for episode in unfinished if not episode.finish]:
                self._advance()
        with timed(metrics, "reward"):
            if Role.REWARD_MODEL in self.roles and not self.engine.weight_sync:
                self.engine.release()  # the reward model may need the native sampler's memory
            return self.rewards.finish(episodes, for_training)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Async RL: go on with the episodes that have been launched, on a second thread, while the block runs."""
        stop = threading.Event()

        def work() -> None:
            while not stop.is_set() and (self._waiting or self._is_busy):
                self._advance()

        with ThreadPoolExecutor(1) as thread:
            working = thread.submit(work)
            try:
                yield
            finally:
                stop.set()
        working.result()

    def update_weights(self, version: int, metrics: Metrics) -> None:
        """Bring the engine to the actor's weights, which have had `version` updates, and probe that they arrived."""
        engine = self.engine
        is_new = version != engine.version
        with timed(metrics, "sync"):
            if engine.asleep:
                self._empty_other_caches()
            if is_new:
                self._drain()
            if is_new or engine.asleep:
                engine.load_weights(version)
        if is_new and engine.weight_sync:
            interval = self.config.agreement.probe_interval
            if self._sync_count == 0 or (interval and self._sync_count % interval == 0):
                with timed(metrics, "probe"):
                    metrics["rollout/probe_error"] = probe(engine, self.inputs)
            self._sync_count += 1

    def _empty_other_caches(self) -> None:
        """A role of another layout is another process on the same devices, and its cached blocks are in the way."""
        others = [one for one in worker_groups(self.roles.values()).values() if one is not self.engine.sampler.workers]
        wait_for_all([on_workers(workers).call(WorkerInterface.free_memory) for workers in others])

    def _drain(self) -> None:
        """Let the engine finish what it has. A partial rollout is paused instead, and goes on under the new weights."""
        if self.config.partial:
            self._receive(self.engine.pause())
        while self._running:
            self._receive(self.engine.collect())

    @property
    def _is_busy(self) -> bool:
        """Whether the engine or an environment is working on an episode."""
        return bool(self._running or (self.turns and self.turns.busy))

    def _advance(self) -> None:
        """Take the environments' answers, send the engine what is ready, and take its responses."""
        if self.turns:
            has_nothing_else = not self._running and (self._in_lockstep or not self._waiting)
            for episode in self.turns.answered(waits=has_nothing_else):
                self._pass_on(episode)
        if not (self._in_lockstep and self._is_busy):
            self._submit_waiting()
        if self._running:
            self._receive(self.engine.collect())

    def _submit_waiting(self) -> None:
        """Neighbours of one group that have only their prompt so far become one request."""
        ready = sorted(self._waiting, key=lambda episode: (episode.ticket, episode.position))
        self._waiting = []
        requests: list[Request] = []
        for episode in ready:
            place, tokens = (episode.ticket, episode.position), episode.tokens()
            self._running[place] = episode
            last = requests[-1] if requests else None
            if last and last.prompt_ids is tokens and (last.group, last.positions.stop) == place:
                requests[-1] = replace(last, count=last.count + 1)
            else:
                requests.append(episode.request(tokens))
        if requests:
            self.engine.submit(requests)

    def _receive(self, responses: Sequence[Response]) -> None:
        for response in responses:
            episode = self._running.pop((response.group, response.position))
            episode.add_response(response, self.engine.version or 0)
            if response.finish == "stop" and episode.environment is not None and self.turns:
                self.turns.step(episode)
                continue
            if response.finish != "paused" or episode.room <= 0:
                episode.finish = "stop" if response.finish == "stop" else "length"
            self._pass_on(episode)

    def _pass_on(self, episode: Episode) -> None:
        if episode.finish:
            self.rewards.start(episode)
        else:
            self._waiting.append(episode)
