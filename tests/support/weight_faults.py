from mindrl.rollout import weight_sync


def withhold(monkeypatch, name):
    """Leave a tensor out of every sync."""
    plan_sync = weight_sync.plan_sync

    def without(*arguments):
        plan = plan_sync(*arguments)
        for bucket in plan:
            bucket.tensors.pop(name, None)
            for _, parts in bucket.senders.values():
                parts[:] = [part for part in parts if part.name != name]
        return plan

    monkeypatch.setattr(weight_sync, "plan_sync", without)
