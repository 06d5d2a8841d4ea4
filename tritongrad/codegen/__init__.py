"""Printers: kernel IR to Triton and to C, and the host program to Python."""
