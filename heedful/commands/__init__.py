"""One module per command. None imports torch until it runs, so `--help` is quick."""
