"""Making groups move from replica to replica, which would otherwise depend on timing."""

from collections import Counter

from mindrl.rollout.generator import Generator
from mindrl.sampling.dispatch import Dispatcher
from tests.support import runs


def move_every_group_once(monkeypatch):
    """Each is paused soon after it has been dealt. Returns the paused responses, as the run goes on."""
    paused, looks, receive = [], Counter(), Generator._receive

    def any_group(dispatcher):
        for group, replica in dispatcher._replica_of_group.items():
            looks[group] += 1
            if looks[group] == 3:
                del dispatcher._replica_of_group[group]
                return replica, group
        return None

    def keeping(generator, responses):
        paused.extend(response for response in responses if response.finish == "paused")
        receive(generator, responses)

    monkeypatch.setattr(Dispatcher, "group_to_move", any_group)
    monkeypatch.setattr(Generator, "_receive", keeping)
    return paused


def assert_moved_groups_went_on(run, paused):
    """For two steps of three groups of four, saved, with no partial rollouts."""
    rows = [row for path in sorted(run.glob("rollouts/*")) for row in runs.read_jsonl(path)]
    assert len(rows) == 24 and all(len(set(row["weight_versions"])) == 1 for row in rows)
    assert any(len(response.ids) for response in paused if response.group < 3)
    for response in paused:
        assert rows[4 * response.group + response.position]["response_ids"][: len(response.ids)] == list(response.ids)
    assert 1 <= runs.metrics(run)[0]["token_mult_prob_error"] < 1.001
