"""Runs a long recurrence that is affine in its state in chunks of time, all at once.

`affine` recognises such a loop, `transitions` finds the state at which each chunk starts, and
`checked_chunks` runs and checks them. Lowering decides when that pays: see its time_plans.py.
"""
