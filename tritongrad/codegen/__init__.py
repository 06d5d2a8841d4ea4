"""Printers: kernel IR to Triton, and the host program to Python."""
