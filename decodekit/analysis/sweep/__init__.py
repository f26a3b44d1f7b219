"""Many samples under many settings."""
