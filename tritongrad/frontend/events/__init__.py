"""Events: what the program does in Python at a point that only the compiled program reaches.

    if h.isnan().any():                         cond %has_nan {
        raise ValueError(f"NaN at step {t}")        event %t <number = 0>
                                                }

An event is a `raise`, or a call that only reports, such as `print`. Kernels can do neither, so they
note what happened, and the host does it once they are done (driver/event_runner.py).

`recording.py` emits an `event` op with the run-time values that Python will need. `recipes.py`
remembers how to make Python's objects from them, and `texts.py` stands in for a formatted string.
At the end of capture, `lowering.py` replaces those ops by ordinary results of the function.
"""
