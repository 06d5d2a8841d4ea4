"""The lock that allows one compilation at a time.

Capture patches torch, and Triton's interpreter patches `triton.language`, for the whole process.
"""

import os
import threading

lock = threading.RLock()

# A child would inherit another thread's compilation half done, with its patches and its lock.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
