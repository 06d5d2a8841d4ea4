"""Read-only questions about a function: dataflow, value ranges, and in-place updates."""
