"""What a person has chosen, as one immutable value with a history. Nothing here runs a model."""
