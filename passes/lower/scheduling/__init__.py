"""Chooses how each loop and branch is to run.

    plan            what a plan is, and how a kernel can be rejected
    candidates      a loop's plans, best first: those of `kernel_plans`, and then `host_plan`
    rewrites        the changes to a loop that plans are made of; `variants` applies them
    parallelism     the axes of a loop that programs can divide, and so its tiles
    search          each loop's place in its list, and the function that results
    plan_to_kernel  from a plan to its kernel
    straight_line   the second plan of a kernel that is no loop

`passes/lower/lowering.py` drives them.
"""
