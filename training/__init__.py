"""One training loop, a recipe per model, and the evaluations."""
