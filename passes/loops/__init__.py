"""Loop transforms that know nothing of the machine."""
