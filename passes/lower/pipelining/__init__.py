"""The last step on a GPU's kernel: its loops overlap each iteration with the next ones' loads.

`pipeliner` is the entry point. Each part below uses only those before it:

    work            estimates a thread's work in some statements
    selects         turns a small branch into selects
    loading_ahead   has each load issued some iterations early, by Triton or in registers
    pipeliner       applies those to each counted loop, and unrolls the short ones
"""
