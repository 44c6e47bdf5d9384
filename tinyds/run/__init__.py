"""A training run: its plan, its folder, and the parts that the loop is made of."""
