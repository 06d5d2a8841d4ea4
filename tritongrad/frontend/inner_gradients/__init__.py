"""Autograd's own API, used inside a compiled function.

leaves.py           `requires_grad_()` and `detach_()`
autograd_calls.py   `torch.autograd.grad`, as a `gradients` op
hidden_paths.py     refuses such a request if eager's graph has a path that the op would miss
accumulation.py     `.backward()` and `.grad`
transforms.py       `torch.func.grad`, `vjp` and `jvp`
effects.py          what is left for the driver to check and to do on each call
"""
