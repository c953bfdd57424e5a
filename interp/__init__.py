"""What a language or vision-language model represents, layer by layer. See docs/api.md.

The public names are listed in __init__.pyi. They load on first use, so opening a cache never
imports transformers or nnsight.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
