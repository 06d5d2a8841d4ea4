"""Random Python around a small recurrence: objects, closures, containers, handlers and modes."""
