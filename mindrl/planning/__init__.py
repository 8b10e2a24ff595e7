"""What a recipe would do and need, worked out with no weights, data, devices or torch."""
