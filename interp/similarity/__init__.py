"""How alike regions, examples and layers are."""
