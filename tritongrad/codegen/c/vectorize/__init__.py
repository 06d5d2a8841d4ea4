"""Turns a kernel into vectorised loop nests. `planner.vectorize` is the entry point.

In C a tile is an array, and a statement on tiles is a loop over that array. The steps are:

    instructions   makes the state of loops and branches explicit, as assignments
    definitions    finds the tiles that are cheaper to recompute than to store
    vector_axes    chooses the axis that each instruction is vectorised along
    grouping       fuses instructions, so that only the values that leave a group are stored
    planner        makes each group a nest of `loop_nests`, using `masks`, `prefetch` and `matmuls`
"""
