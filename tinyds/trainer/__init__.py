"""A training run: the loop, and the parts that it is made of."""
