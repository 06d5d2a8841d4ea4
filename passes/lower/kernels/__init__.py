"""Builds kernel IR from tensor ops.

`fused_kernel` and `loop_kernel` are the entry points. Each part below uses only those before it:

    builder        emits statements, each once, and as far out of the loops as it can go
    indexing       arithmetic on positions, with the masks that keep them in range
    axis_tiler     covers an axis of a tensor with one tile, or with a loop over blocks
    elements       computes a value of the tensor IR at an index, by a rule of `element_rules`
    grid_program   finds the block of each tensor that is this program's, and stores it
    scratch        memory that only one program uses, and its barriers
    carry_tiles    a loop's state as tiles, and `held_values`, which spills some of it to scratch
"""
