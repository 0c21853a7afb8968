"""The study that compares selective, dilution and softmax attention: its runs, and the report on them."""
