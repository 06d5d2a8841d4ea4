"""The tensor IR's text form: `printer` writes it and `parser` reads it."""
