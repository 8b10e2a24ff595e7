"""Environments for multi-turn tasks and tool use: their interface, and a calculator."""
