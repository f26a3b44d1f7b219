"""Stock ipywidgets. Each group reports changes, and is told what to show."""
