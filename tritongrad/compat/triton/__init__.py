"""Triton's private APIs, and the faults of its versions."""
