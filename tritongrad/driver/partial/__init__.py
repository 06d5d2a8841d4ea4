"""Runs a call that cannot be captured whole: in Python, with each loop compiled on its own.

    partial_function.py   the state of one compiled function's such calls, and its warning
    following.py          follows the calls that it makes, to reach the loops in its callees
    sites.py              one loop's graphs, and when to stop making more
    rehearsal.py          a first run of a loop by Python, to see how its results are used

frontend/breaks/ rewrites the code that calls these.
"""
