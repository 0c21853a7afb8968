"""Selective attention (Leviathan, Kalman and Matias, arXiv 2410.02703)."""
