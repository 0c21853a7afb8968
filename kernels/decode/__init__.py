"""One new token for each of a batch of sequences, over a paged cache."""
