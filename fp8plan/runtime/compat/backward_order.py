"""Changes the order in which autograd runs the nodes that are ready."""

from typing import Any

_HIGH_SEQUENCE_NUMBER = 2**63
"""Above the number of any node that a forward creates. Autograd runs the ready node with the highest number first."""


def prioritize_node(grad_fn: Any) -> None:
    """Make autograd run the node `grad_fn` as soon as its gradient is ready, however early it was created."""
    grad_fn._set_sequence_nr(_HIGH_SEQUENCE_NUMBER)
