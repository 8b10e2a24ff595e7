# Tests give every setting as an override.
