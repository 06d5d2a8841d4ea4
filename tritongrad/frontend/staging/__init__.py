"""Python's own control flow, as regions of the IR. docs/python.md says what is captured.

Each function that the user's code calls is rewritten (`syntax`), so that its `if`, `for` and
`while` become calls (`statements`). Those run as Python would while they meet only Python values.
On a tensor they trace their bodies into a `cond` or a loop, and whatever Python state a body turns
out to change (`places`) becomes that op's results or carries (`forms`).
"""
