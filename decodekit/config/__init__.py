"""What to decode with: options, engines' presets, a run's settings and its plan."""
