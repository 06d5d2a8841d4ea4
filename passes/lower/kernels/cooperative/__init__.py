"""Builds the cooperative kernel of a wide cell. Each part uses only those before it:

own_blocks           the tiles of each value that are this program's
exchanges            the matmuls, for which programs exchange values across a grid barrier
cooperative_kernel   the loop
"""
