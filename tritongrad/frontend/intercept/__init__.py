"""Torch calls that must be caught above the dispatcher."""
