"""The processes that `mpirun` has started, called ranks.

The first call here joins them; a process that no launcher has started is rank 0 of 1, and needs no
MPI. Where the ranks cannot be joined, or one has ended, a call raises BackendUnavailable.

Every rank makes the same collective calls in the same order, on tensors of the same shapes and
dtypes; otherwise each raises InvalidArgument. Data goes through the host, and no gradient is
recorded.
"""

from collections.abc import Iterable

from tenfuse import _core
from tenfuse._core import Tensor

__all__ = [
    "all_reduce",
    "average_gradients",
    "barrier",
    "broadcast",
    "get_local_rank",
    "get_rank",
    "get_world_size",
    "is_available",
]


def is_available() -> bool:
    """Whether the plug-in and its MPI can be loaded. This joins nothing."""
    return _core._mpi_is_available()


def get_rank() -> int:
    """This process's number, from 0."""
    return _core._get_rank()


def get_local_rank() -> int:
    """This process's number among the ranks of its own machine."""
    return _core._get_local_rank()


def get_world_size() -> int:
    """The number of ranks."""
    return _core._get_world_size()


def barrier() -> None:
    """Waits until every rank has called it."""
    _core._barrier()


def all_reduce(tensor: Tensor, op: str = "sum") -> None:
    """Replaces `tensor` on every rank by the ranks' tensors, combined element by element.

    `op` is "sum", "prod", "max" or "min". Half precision is combined in float32, and rounded once.
    """
    _core._all_reduce(_target("all_reduce", tensor), op)


def broadcast(tensor: Tensor, src: int = 0) -> None:
    """Replaces `tensor` on every rank by that of rank `src`."""
    _core._broadcast(_target("broadcast", tensor), src)


def average_gradients(parameters: Iterable[Tensor], bucket_bytes: int = 25 << 20) -> None:
    """Replaces each parameter's gradient by its mean over the ranks; call it after backward.

    Gradients travel together in buckets of up to `bucket_bytes`, and a larger one alone. A gradient
    that only some ranks have counts as zeros on the others.
    """
    _core._average_gradients(parameters, bucket_bytes)


def _target(op: str, tensor: Tensor) -> Tensor:
    """Anything else would be converted, and the result lost with the copy."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: expected a tenfuse tensor, got {type(tensor).__name__}")
    return tensor
