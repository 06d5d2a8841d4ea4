"""Differential fuzzing: random programs, compiled and compared with eager PyTorch."""
