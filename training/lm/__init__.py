"""Training and evaluating language models."""
