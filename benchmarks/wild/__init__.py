"""Loops that were written with no thought for this compiler, and what it makes of them.

libraries   third-party programs, called unchanged
habits      loops in researchers' usual idioms
blockers    one small program for each kind of line that is hard to compile
outcomes    checks each against eager, and says whether its loops became kernels
speed       times the libraries' programs beside eager, at realistic sizes
"""
