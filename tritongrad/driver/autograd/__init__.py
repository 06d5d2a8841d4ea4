"""Joins a compiled call to torch's autograd and to `torch.func`."""
