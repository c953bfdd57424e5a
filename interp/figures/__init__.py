"""Figures, as matplotlib objects that need no display. matplotlib loads with the first one."""

import lazy_loader

# nnsight gives every object a `save`, which Python would find before asking the lazy loader.
from interp.figures.files import save as save

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
