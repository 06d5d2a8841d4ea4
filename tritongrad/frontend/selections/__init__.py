"""Selections: axes whose length the data decides within a bound, as in `x[mask]` and `x[:n]`.

making.py           gives a selection a symbolic size, so that every ATen rule works on it
padding.py          at the end of capture, pads each such axis to its bound, and masks the padding
batched_externs.py  the operators of torch's own that can take a padded batch
padded_axes.py      where the real entries of a padded axis lie
padded_indexing.py  reads and writes at computed positions, on padded axes
"""
