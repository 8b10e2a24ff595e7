"""LoRA, for both backends."""
