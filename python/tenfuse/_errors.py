"""The typed errors. Each also derives from the built-in exception that fits it."""

__all__ = [
    "BackendUnavailable",
    "BroadcastIncompatible",
    "DTypeMismatch",
    "DeviceMismatch",
    "Error",
    "FormatError",
    "IndexOutOfRange",
    "InvalidArgument",
    "NotImplemented",
    "OutOfMemory",
    "ShapeMismatch",
    "TraceError",
]


class Error(Exception):
    """The base of every error. A message names the op, what came and what would do."""


class InvalidArgument(Error, ValueError):
    """An argument that no more specific error describes: an axis, a step, a name, a path."""


class TraceError(InvalidArgument, TypeError):
    """A fused function does something that one elementwise kernel cannot."""


class ShapeMismatch(Error, ValueError):
    """Sizes that must agree do not."""


class BroadcastIncompatible(Error, ValueError):
    """Shapes that do not broadcast to one another."""


class DTypeMismatch(Error, TypeError):
    """A dtype that the op does not take, or two that must be the same and are not."""


class DeviceMismatch(Error, ValueError):
    """Operands on different devices."""


class IndexOutOfRange(Error, IndexError):
    """An index outside its axis. A GPU reports it at the next read of a result, at the latest."""


class NotImplemented(Error, NotImplementedError):
    """A valid request that this backend cannot serve."""


class BackendUnavailable(Error, RuntimeError):
    """A device that is absent, lost or lacks a library. The message says what to install."""


class OutOfMemory(Error, MemoryError):
    """An allocation failed, also after cached memory was given back. The device stays usable."""


class FormatError(Error, ValueError):
    """A file is damaged, or not of the format that it claims."""
