"""What each kind of machine holds, and what work costs on it."""
