"""Long-context evaluations of language models."""
