"""Runs IR directly: `tensors` is the reference, and `scalars` is a shortcut for plain numbers."""
