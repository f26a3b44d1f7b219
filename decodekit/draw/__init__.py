"""Randomness that never touches the global generator."""
