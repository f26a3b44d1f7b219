"""Traces of transformers' own `generate`."""
