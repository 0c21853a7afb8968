"""`heedful.attention_map`."""
