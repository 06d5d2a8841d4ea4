"""Loop transforms that trade recomputation for the memory that backward needs."""
