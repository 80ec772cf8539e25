from .errors import HooklineError as HooklineError
from .errors import HooklineWarning as HooklineWarning

from .sae import SparseAutoencoder as SparseAutoencoder
from .sae import SparseAutoencoderConfig as SparseAutoencoderConfig
__version__: str
