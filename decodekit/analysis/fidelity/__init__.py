"""How faithful one model is to another, over many prompts."""
