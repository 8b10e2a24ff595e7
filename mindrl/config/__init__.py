"""The recipe: its schema, its readers, and the checks that need no weights."""
