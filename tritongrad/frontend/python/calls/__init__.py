"""What rewritten code calls in the place of each function, operator and builtin."""
