"""The paged cache from which an engine serves, and the steps that read and write it."""
