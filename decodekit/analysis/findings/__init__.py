"""The checks behind `diagnose`. Each is named after the kind of finding that it returns."""
