"""Attention maps: one layer's weights or history, worked out again in tiles and pooled as they are made."""
