"""Passes that keep what a program computes and lower what it costs."""
