"""`mode="max-autotune"`: compile a call in several ways, time each, and keep the fastest.

configs.py       the ways to compile it: other plans for its loops, and other thresholds
measurements.py  runs one of them on the call's arguments, checks it and times it
autotuner.py     the search
outcomes.py      what the search found, and its entry in the cache
"""
