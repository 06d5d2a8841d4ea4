"""Capture of `torch.autograd.Function`."""
