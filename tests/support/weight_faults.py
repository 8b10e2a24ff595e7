from mindrl.rollout import engine


def withhold(monkeypatch, name):
    """Leave a tensor out of every sync."""
    plan_sync = engine.plan_sync

    def without(*arguments):
        plan = plan_sync(*arguments)
        for bucket in plan:
            bucket.tensors.pop(name, None)
            for _, parts in bucket.senders.values():
                parts[:] = [part for part in parts if part.name != name]
        return plan

    monkeypatch.setattr(engine, "plan_sync", without)
