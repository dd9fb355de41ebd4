"""ReContext: a model's own attention picks sentences from a long document, which are replayed before the question."""

import lazy_loader

# `__init__.pyi` declares the public names. They load on first use, so commands without a model never import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
