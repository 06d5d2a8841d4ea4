"""Loads generated code and runs it. Nothing here captures, transforms or prints a program."""
