"""Rewrites a function's source, so that its control flow, reads and calls go through hooks.

Tracing alone cannot see an `if` on a tensor, or a read of a Python attribute. So before a user's
function runs under capture, `conversion.py` finds its source and applies two rewrites:

1. `statement_syntax.py` and `expression_syntax.py` turn control flow and calls into hook calls. 2.
`read_syntax.py` does the same for reads, and for the methods that Python calls implicitly.

The hooks themselves are in frontend/python/. On ordinary values they do what Python would.
"""
