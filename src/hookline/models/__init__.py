"""What Hookline knows of a Hugging Face model: loading and running it, and its sites' names."""

# Names load on first use, so that collecting from a plain module never imports transformers.
import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
