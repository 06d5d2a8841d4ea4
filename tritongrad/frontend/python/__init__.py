"""Captures Python's own control flow and object model. docs/python.md says what is captured.

Each function that the user's code calls is rewritten by frontend/syntax, so that its statements,
reads and calls go through `hooks`. The hooks behave like plain Python for as long as they meet only
Python values. Where a tensor decides a branch or a loop, they *stage* it: they trace its body into
a region of the IR, and whatever Python state the body changes becomes that op's results or carries.

    values/     Python values that pass through a region
    objects/    attribute lookup, and what code that is not rewritten can do to objects
    histories/  lists that a loop reads while it fills them
    control/    `if`, `for`, `while` and jumps
    calls/      what is called in the place of each function, operator and builtin
"""
