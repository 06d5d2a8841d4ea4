"""Collections of programs that many tests run."""
