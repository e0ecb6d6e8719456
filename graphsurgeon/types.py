"""The types of the library's arguments and results, for annotations and `isinstance`. Only the library makes them.

Example:
    >>> from graphsurgeon.types import Rewritten, Site
    >>> def without(model: torch.nn.Module, site: Site) -> Rewritten:
    ...     return gs.rewrite(model, gs.remove(site))
    >>> isinstance(without(torch.nn.Sequential(torch.nn.ReLU()), "0"), Rewritten)
    True
"""

from graphsurgeon._ask.debug.answer import Answer
from graphsurgeon._ask.debug.compare import Comparison
from graphsurgeon._ask.dependence.queries import Dependencies, Elements
from graphsurgeon._ask.gradients.concepts import Concepts
from graphsurgeon._ask.gradients.layer_grads import Maximized
from graphsurgeon._ask.gradients.sample_grads import PerSampleGrads
from graphsurgeon._ask.sparse.derivatives import SparseDerivative
from graphsurgeon._base.savings import Report
from graphsurgeon._edit.edits.edits import Edit
from graphsurgeon._edit.surgery.surgery_report import SurgeryReport
from graphsurgeon._graphs.tape.call_graph import Graph
from graphsurgeon._graphs.tape.grammar import InputOf, Op, Site
from graphsurgeon._graphs.tape.listing import SiteTable
from graphsurgeon._graphs.tape.report import RunReport
from graphsurgeon._runs.run.run import Run
from graphsurgeon._runs.run.sweep import Sweep
from graphsurgeon._show.measure.benchmark import Benchmark
from graphsurgeon._show.measure.profile import Profile
from graphsurgeon._show.pictures.picture import Picture
from graphsurgeon._train.memory.plan_report import MemoryReport
from graphsurgeon._train.rewrite.partial import Partial
from graphsurgeon._train.rewrite.runtime.engine import RewriteReport
from graphsurgeon._train.rewrite.runtime.module import Rewritten
from graphsurgeon._train.share.share_report import ShareReport

__all__ = [
    "Answer",
    "Benchmark",
    "Comparison",
    "Concepts",
    "Dependencies",
    "Edit",
    "Elements",
    "Graph",
    "InputOf",
    "Maximized",
    "MemoryReport",
    "Op",
    "Partial",
    "PerSampleGrads",
    "Picture",
    "Profile",
    "Report",
    "RewriteReport",
    "Rewritten",
    "Run",
    "RunReport",
    "ShareReport",
    "Site",
    "SiteTable",
    "SparseDerivative",
    "SurgeryReport",
    "Sweep",
]
