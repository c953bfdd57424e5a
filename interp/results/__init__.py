"""Saving results with what they were computed from."""
