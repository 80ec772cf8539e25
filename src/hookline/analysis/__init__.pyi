from .attribution import attribute as attribute
from .diffing import Comparison as Comparison
from .diffing import compare_models as compare_models
from .effects import Attribution as Attribution
from .evaluation import evaluate as evaluate
from .figures import Evaluation as Evaluation
from .steering import steer as steer
from .strongest import top_examples as top_examples
