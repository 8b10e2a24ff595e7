"""What a model talks to over several turns."""
