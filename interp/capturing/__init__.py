"""From examples to a cache, computing only what the folder lacks."""
