"""An explorer's state and work, with no widget in it."""
