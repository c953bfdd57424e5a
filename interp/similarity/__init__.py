"""How alike regions, examples and layers are.

docs/methods.md defines the measures. `curves` reports them by layer, `labels` decides what is
compared, `reading` takes it from the cache, and `pairs` says which module has each kind of measure.
"""
