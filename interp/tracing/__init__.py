"""The one way a model's activations are read, edited or cut short. See docs/architecture.md."""
