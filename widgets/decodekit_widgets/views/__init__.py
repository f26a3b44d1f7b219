"""Pure functions from a trace to HTML. They know nothing of Jupyter."""
