"""Reverse mode: linearize, separate the linear part, transpose it (Radul et al., POPL 2023)."""
