"""Per-example gradient clipping."""

from torchlot.clipping.gradients import ClippedSum, GradientCallback, clipped_grad
from torchlot.clipping.graphs import GraphFeature, compute_graph_features, iterate_upstream_nodes
from torchlot.clipping.non_finite import is_non_finite_error
from torchlot.clipping.record_search import find_non_finite_records

__all__ = [
    "ClippedSum",
    "GradientCallback",
    "GraphFeature",
    "clipped_grad",
    "compute_graph_features",
    "find_non_finite_records",
    "is_non_finite_error",
    "iterate_upstream_nodes",
]
