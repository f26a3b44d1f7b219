"""A model on a running server: llama-server, or one with OpenAI's completions route."""
