"""Worker groups: in this process, or on Ray."""
