"""Default limits, where the command line can read them without loading PyTorch."""

MAX_CONTEXT = 131_072  # tokens in a prompt and its output
MAX_QUEUE = 256  # requests that wait for room in the cache
MAX_RUNNING = 128  # requests in a batch
MAX_RUNNING_CONVERTED = 256  # of a converted model, whose pool holds about ten times as many
DEFAULT_NEW_TOKENS = 1024  # small models hardly ever write an end token
