"""Everything that a run reads, found and checked before any weights are loaded."""
