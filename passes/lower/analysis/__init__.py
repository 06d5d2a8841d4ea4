"""What lowering asks about each value: its axes, its strides, and whether the host knows it."""
