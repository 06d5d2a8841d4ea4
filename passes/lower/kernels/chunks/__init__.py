"""GPU kernels in which an iteration takes a whole chunk of steps, for loops with a large state.

chunk_layout     which thread holds which elements of the state
chunk_program    a program whose tiles have that layout, and an axis for the chunk's steps
chunk_kernel     the loop over chunks, and the unrolled recurrences in it
"""
