"""Prints kernels as C with GCC's vector extensions.

A tile is an array. `steps` makes loop state explicit, `layout` picks the axis that each statement
is vectorised along, and `nests` groups statements into loop nests, so that only the values that
leave a nest are stored. `include/` holds the vector operations and the launcher.
"""
