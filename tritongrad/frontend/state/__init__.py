"""The Python objects that a call reads and changes: how to find, compare and restore them.

A compiled function is valid only while the Python state that it read stays the same, and it has to
repeat the changes that the original makes. Start with `snapshot.py`, which ties these together:

- `reads.py` records each read as an access path (`paths.py`, `getters.py`). Paths become guards.
- `watches.py` saves an object's contents before it changes, so that the change can be undone.
- `replay.py` and `templates.py` repeat the changes, and rebuild the result, after each later call.
- `library_state.py` exempts the changes that a library makes to its own caches.
"""
