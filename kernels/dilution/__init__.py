"""Dilution attention (Royer Research Labs)."""
