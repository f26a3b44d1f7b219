"""Questions about runs: how likely, why, how stable, how different."""
