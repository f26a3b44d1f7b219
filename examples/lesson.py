"""Writes the example page of the README: python examples/lesson.py [PATH]."""

import sys

import decodekit as dk
from decodekit_widgets import export_html

TEXT = """A language model gives every possible next token a probability, and one is drawn. \
The random numbers here are fixed, so the text changes only where a setting changes the winner.

Move a slider, and then click the first word that changed to see its rivals."""

model, prompt = dk.load("distilbert/distilgpt2"), "The lighthouse keeper opened the door and saw"
trace = dk.generate(model, prompt, temperature=0.8, top_k=40, top_p=0.9, max_new_tokens=24, seed=3)
path = sys.argv[1] if sys.argv[1:] else "lesson.html"
sliders = ["temperature", "top_k", "top_p"]
print(export_html(trace, path, sliders, title="How does a model pick a word?", text=TEXT))
