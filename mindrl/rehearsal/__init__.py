"""A recipe, shrunk to a few real steps of a tiny random model on CPU."""
