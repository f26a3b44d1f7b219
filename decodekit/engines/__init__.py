"""Other engines' ways of asking for a run."""
