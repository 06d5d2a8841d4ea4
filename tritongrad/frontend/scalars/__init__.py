"""Python numbers whose values are known only at run time: loop indices, flags and symbolic sizes.

The user's code holds a *placeholder* for each such number, which must behave as the number would:

- `symbolic_scalars.py`: a number that the compiled program computes, such as a loop's index.
  `arithmetic.py` gives it Python's semantics, and `numpy_arithmetic.py` NumPy's.
- `varying_numbers.py`: makes one for each number that has changed between calls.
- `sizes_as_ints.py`: a size that varies between calls, built on torch's `SymInt`.
- `disguise.py`: lets both pass for an `int`, a `float` or a `bool`.
"""
