"""Edits to a model's activations, each measured beside a control."""
