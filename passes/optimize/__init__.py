"""Clean-ups that apply to any function: they keep what it computes, and lower what it costs."""
