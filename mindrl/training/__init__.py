"""The engine that holds a model and its optimizer, the driver's handle on it, and checkpoints."""
