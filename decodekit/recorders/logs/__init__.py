"""A log of many replies: a row for each, and a trace on request."""
