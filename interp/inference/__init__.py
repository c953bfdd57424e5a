"""What a model says and holds, read from a pass with no cache."""
