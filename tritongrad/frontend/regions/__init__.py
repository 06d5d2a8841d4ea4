"""Capture of the ops that have a body: `cond`, `scan`, `while` and their kin."""
