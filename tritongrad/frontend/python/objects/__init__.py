"""Python's object model followed by hand, and what code that is not rewritten may do to objects."""
