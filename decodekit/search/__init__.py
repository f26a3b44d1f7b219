"""Policies that pick tokens from the scores that the stages leave."""
