"""A user's own function or object as a stage."""
