"""What differs between versions of CPython, or is private to it or to its standard library."""
