"""Rewrites a loop's kernel so that it says which thread holds each element.

Triton chooses the layout of a tile from the loads that it comes from. For a cell's weights, that
spreads each sum over all warps, and every sum and every store then goes through shared memory. A
tile whose last axis has one lane for each thread leaves Triton nothing to choose.

    forms      how a tile can be divided among threads, and the forms in which each one is needed
    team       the arithmetic of a program's threads: their positions, reductions and exchanges
    stages     orders statements, so that vectors cross between threads together
    by_thread  the rewrite itself
    fitting    the entry point, which chooses the number of threads
    traffic    the barriers and shuffles that the compiled result should hold
"""
