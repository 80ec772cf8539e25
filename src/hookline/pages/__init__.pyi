from .probe_folder import save_probes as save_probes
from .probe_plot import plot_probes as plot_probes
from .prompt import Inspection as Inspection
from .prompt import inspect as inspect
from .report import write_report as write_report
