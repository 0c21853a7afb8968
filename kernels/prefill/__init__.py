"""Reading a chunk of a prompt into the paged cache, in Triton."""
