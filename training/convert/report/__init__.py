"""What a conversion saves and costs.

`run` makes the report, from a `comparison` with the original on held-out `probes`, and with two `baselines`.
"""
