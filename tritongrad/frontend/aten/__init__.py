"""Turns calls to ATen operators into IR.

`dispatch.py` receives each call and chooses how to translate it, and `rules/` has the translations.
An operator with neither a rule nor a decomposition stays a call to torch: an `extern` op, whose
gradient `extern_gradient.py` traces. `argument_errors.py` and `preconditions.py` keep the errors
that torch's own kernel would have raised.
"""
