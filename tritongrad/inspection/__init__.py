"""`explain`, with its summary and its page, and `compare`."""
