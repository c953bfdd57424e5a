"""Rows of activations: how they were made, what each stands for, and how they are pooled."""
