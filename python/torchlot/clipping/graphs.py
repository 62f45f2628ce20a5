"""Traverses an autograd graph."""

from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.autograd.graph import Node

# A node's name, followed by the names of its inputs or by the id of its parameter.
GraphFeature = tuple[str | int | None, ...]


def iterate_upstream_nodes(tensor: Tensor) -> Iterator[Node]:
    """Yields each autograd node that `tensor` depends on, once."""
    pending, visited = [tensor.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            yield node
            pending += [input_node for input_node, _ in node.next_functions]


def compute_graph_features(losses: Tensor, parameters: Iterable[Tensor]) -> set[GraphFeature]:
    """Returns the set that the graph's signature is a hash of, to compare graphs node by node."""
    parameter_ids = set(map(id, parameters))
    features: set[GraphFeature] = set()
    for node in iterate_upstream_nodes(losses):
        if id(leaf := getattr(node, "variable", None)) in parameter_ids:
            features.add((node.name(), id(leaf)))
        else:
            # A loop's iteration count can set the input count of cat().
            inputs = node.next_functions[:2]
            features.add((node.name(), *(each.name() if each else None for each, _ in inputs)))
    return features
