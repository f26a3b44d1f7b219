"""The default backend: a transformers model in torch."""
