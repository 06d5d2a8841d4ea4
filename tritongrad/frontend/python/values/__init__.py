"""How Python's values are represented while they pass through a captured loop or branch."""
