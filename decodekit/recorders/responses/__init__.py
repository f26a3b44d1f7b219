"""A logged reply of a server or a hosted API, as a trace."""
