"""What a run shows and stores: the console, metrics, its folder, trackers, `mindrl check` and `mindrl report`."""
