"""Keeps the pickles of earlier releases loadable.

A pickle names each class and function by the path of its module. So when such a module moves, its
old path must still import. tests/released/ holds pickles that use each of these.
"""

import sys

from tritongrad.driver import compiled, module

sys.modules["tritongrad.runtime.compiled"] = compiled
sys.modules["tritongrad.runtime.module"] = module
