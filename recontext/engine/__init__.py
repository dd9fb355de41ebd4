"""Batched inference over a cached prefix. Probes and methods use only the names that this package exports."""

import lazy_loader

# `__init__.pyi` declares the public names. They load on first use, so commands without a model never import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
