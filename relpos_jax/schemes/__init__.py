"""Position schemes, one per file. They supply tables and transforms; `core` does the attention."""

import lazy_loader

# The names are listed in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
