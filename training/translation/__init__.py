"""Sentence pairs, the translator's recipe and its evaluation."""
