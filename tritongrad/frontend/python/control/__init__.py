"""Python's `if`, `for` and `while`, and its conditions, as regions of the IR."""
