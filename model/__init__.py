"""The networks, their caches, tokenizers and checkpoints."""
