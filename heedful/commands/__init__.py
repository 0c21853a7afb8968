"""Each module adds its commands in `register`, and imports torch only when one runs, so `--help` is quick."""
