"""Hook any PyTorch model, store its activations, train coders and probes, and trace circuits."""

# Names load on first use, so that `hookline --help` never imports torch. They are listed once, in
# `__init__.pyi`, where type checkers and editors read them too.
import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
