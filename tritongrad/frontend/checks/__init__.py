"""The run-time checks that raise what eager code would raise.

Eager code raises for an index out of range or a division by zero, so compiled code must too. During
capture, `emit.py` adds a `check` op for each such condition, and `handlers.py` finds whether the
user's code would catch the error. At the end, `pruning.py` removes the checks that cannot fail.
`integer_overflow.py` and `size_arithmetic.py` cover Python's unbounded integers.
"""
