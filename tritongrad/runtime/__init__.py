"""Guards, the autograd bridge, the source cache, and launching."""
