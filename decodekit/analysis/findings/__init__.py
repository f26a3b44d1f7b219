"""The checks behind `diagnose`. `checks.py` lists them all, and `trials.py` tries their cures."""
