"""A text that some engine wrote, as a trace."""
