"""The state of one capture: which SSA value each fake tensor and each symbolic size stands for.

Capture runs the user's function on fake tensors. One such run is an *attempt*, and has its own
`Tracer` (`tracer.py`). If an attempt learns that it should have started differently, capture starts
over with new `decisions.py`.

A *region* is the body of a loop or a branch, and to *refuse* is to raise `CaptureError`.
"""
