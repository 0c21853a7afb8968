"""From logits to tokens. `plain` defines the steps in PyTorch, and `fused` and `search` take them in Triton."""
