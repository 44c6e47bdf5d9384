"""Models whose code is the user's own: importing it, building the model, and finding out how it behaves."""
