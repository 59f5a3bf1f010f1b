"""Segment very large microscopy images with learned separable filters.

The names in ``__all__`` are public, and are listed in __init__.pyi. Every submodule is private.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
