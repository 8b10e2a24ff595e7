"""What a run shows and stores, and checks of it."""
