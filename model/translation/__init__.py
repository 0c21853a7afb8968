"""Translators, and the text handling that turns documents into sentences and back."""
