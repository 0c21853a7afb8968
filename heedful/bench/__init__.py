"""The benchmarks behind `heedful bench`."""
