"""Loading models, and all that differs between architectures."""
