"""Traces of runs that another engine drives."""
