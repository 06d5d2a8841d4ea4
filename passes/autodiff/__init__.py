"""Reverse mode, as forward mode and then a transpose (Radul et al., POPL 2023).

    linearize                Compute a *tangent* beside each *primal* value, the program's own.
    disconnect_recompute     Give the tangents of a `recompute` region their own primal values.
    unzip                    Split each loop and branch into a primal one and a *linear* one.
    partition                Cut the function into the forward pass and a linear function.
    transpose                Run the linear function backwards, from *cotangents* to gradients.

A value or an op is *linear* if it depends on a tangent. The primal values that linear ops read and
that forward saves are the *residuals*, and a loop's stack of one of them is a *tape*. Each step
gives ordinary IR, so its output can be differentiated again.
"""
