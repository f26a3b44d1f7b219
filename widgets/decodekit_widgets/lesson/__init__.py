"""One HTML file with sliders that need no kernel: Python draws every position ahead of time."""
