"""Token ids: their text, and the sequences that they form."""
