"""Builds the host program: its buffers, launches and host loops."""
