from .analysis import Attribution as Attribution
from .analysis import Comparison as Comparison
from .analysis import Evaluation as Evaluation
from .analysis import attribute as attribute
from .analysis import compare_models as compare_models
from .analysis import evaluate as evaluate
from .analysis import steer as steer
from .analysis import top_examples as top_examples
from .coders import Crosscoder as Crosscoder
from .coders import CrosscoderConfig as CrosscoderConfig
from .coders import SparseAutoencoder as SparseAutoencoder
from .coders import SparseAutoencoderConfig as SparseAutoencoderConfig
from .coders import Transcoder as Transcoder
from .coders import TranscoderConfig as TranscoderConfig
from .coders import Transcoders as Transcoders
from .coders import load_coder as load_coder
from .coders import to_jumprelu as to_jumprelu
from .collection import collect as collect
from .collection import collect_from as collect_from
from .diagnosis import doctor as doctor
from .errors import HooklineError as HooklineError
from .errors import HooklineWarning as HooklineWarning
from .feed import JaxIterator as JaxIterator
from .feed import LastBatchPolicy as LastBatchPolicy
from .feed import Loader as Loader
from .feed import PeekableJaxIterator as PeekableJaxIterator
from .hooks import CacheProxy as CacheProxy
from .hooks import CompositeHookingContextFactory as CompositeHookingContextFactory
from .hooks import EarlyStoppingException as EarlyStoppingException
from .hooks import HookedModule as HookedModule
from .hooks import HookingContext as HookingContext
from .hooks import HookingContextFactory as HookingContextFactory
from .hooks import HookingContextWithCache as HookingContextWithCache
from .hooks import Interceptor as Interceptor
from .hooks import MultiHookHandle as MultiHookHandle
from .hooks import MultiHookManager as MultiHookManager
from .hooks import ParallelModuleDict as ParallelModuleDict
from .hooks import Prober as Prober
from .hooks import capture as capture
from .hooks import edit as edit
from .hooks import list_sites as list_sites
from .hooks import register_hook_to_module as register_hook_to_module
from .hooks import resolve_submodule_path as resolve_submodule_path
from .memory import WholeMemoryTensor as WholeMemoryTensor
from .memory import create_wholememory_tensor as create_wholememory_tensor
from .memory import (
    create_wholememory_tensor_from_filelist as create_wholememory_tensor_from_filelist,
)
from .memory import destroy_wholememory_tensor as destroy_wholememory_tensor
from .models import load_model as load_model
from .pages import Inspection as Inspection
from .pages import inspect as inspect
from .pages import plot_probes as plot_probes
from .pages import save_probes as save_probes
from .pages import write_report as write_report
from .pages.frontier import compare_saes as compare_saes
from .pages.tracing import Graph as Graph
from .pages.tracing import trace as trace
from .parallel import Communicator as Communicator
from .parallel import DataParallelWithModelAttributes as DataParallelWithModelAttributes
from .parallel import (
    DistributedDataParallelWithModelAttributes as DistributedDataParallelWithModelAttributes,
)
from .parallel import create_group_communicator as create_group_communicator
from .parallel import finalize as finalize
from .parallel import get_global_communicator as get_global_communicator
from .parallel import init as init
from .pipeline import run as run
from .probes import Probe as Probe
from .probes import train_probe as train_probe
from .probes import train_probes as train_probes
from .store import CollectedDataset as CollectedDataset
from .store import Store as Store
from .store import StoreWriter as StoreWriter
from .store import convert_store as convert_store
from .store import describe as describe
from .store import open_store as open_store
from .training import Tuning as Tuning
from .training import choose_config as choose_config
from .training import plan_sweep as plan_sweep
from .training import train_crosscoder as train_crosscoder
from .training import train_sae as train_sae
from .training import train_saes as train_saes
from .training import train_transcoder as train_transcoder
from .training import train_transcoders as train_transcoders

__version__: str
