"""Models: what the loop asks for logits."""
