"""Capture: run a Python function once on fake tensors, and record what it does as IR."""
