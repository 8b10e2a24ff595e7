from mindrl.rollout import weight_sync


def withhold(monkeypatch, name):
    """Leave a tensor out of every sync."""
    route_sync = weight_sync.route_sync

    def without(model, offers, wants, **options):
        return route_sync(model, offers, [[block for block in own if block[0] != name] for own in wants], **options)

    monkeypatch.setattr(weight_sync, "route_sync", without)
