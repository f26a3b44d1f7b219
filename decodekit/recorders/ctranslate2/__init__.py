"""Traces of a CTranslate2 generator's own runs."""
