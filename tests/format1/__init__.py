"""Caches, a head and a gate in format 1, as release 0.1.0 wrote them. See make.py."""
