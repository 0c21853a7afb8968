"""Attention maps of any served model: the options, the work, what is kept for zooming, and the formats."""
