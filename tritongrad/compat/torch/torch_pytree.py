"""Torch's pytree library, which flattens nested containers into a list of leaves and back."""

from torch.utils import _pytree as pytree

__all__ = ["pytree"]
