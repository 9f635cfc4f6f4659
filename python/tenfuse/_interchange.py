"""Tensors from and to other libraries' arrays, Python's lists, and pickles.

NumPy is imported on first use, because it takes longer than all the rest of `import tenfuse`.
"""

from __future__ import annotations

from collections import UserList, deque
from typing import TYPE_CHECKING, Any

from tenfuse import _array_api, _core, _dtype, _expr, _quantized
from tenfuse._core import Tensor
from tenfuse._device import Device
from tenfuse._errors import DTypeMismatch, InvalidArgument

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tenfuse._hints import DTypeLike

__all__ = ["asarray", "from_dlpack"]

_DLPACK_CPU = (1, 0)
_DLPACK_HOST_DEVICES = (1, 3)
_DLPACK_CUDA_DEVICES = (2, 13)
_DLPACK_DEFAULT_STREAM = 1
_LISTS = (list, tuple, deque, UserList)
# NumPy has these only through the ml_dtypes package, and cannot export them.
_NOT_IN_NUMPY = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
# These functions of NumPy's would call a tensor's own method, with keywords that it lacks.
_CALL_A_METHOD = ("sum", "prod", "mean", "max", "amax", "min", "amin", "all", "any")


def from_dlpack(x: Any, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of `x`, any CPU or CUDA array that has `__dlpack__`.

    On CUDA, later ops wait for the work that the producer has queued. Read-only memory is never
    written. Another `device`, or `copy=True`, gives a copy. With a `device`, `x` may also be on one
    that tenfuse lacks, if its library can copy it to the CPU.
    """
    if isinstance(x, Tensor):
        tensor = x.detach()
    elif hasattr(x, "__dlpack__"):
        if hasattr(x, "is_neg") and x.is_neg():
            # PyTorch keeps the sign of such a view apart from its memory, and exports only that.
            if copy is False:
                raise InvalidArgument("from_dlpack: a lazily negated tensor needs a copy")
            x = x.resolve_neg()
        capsule = _capsule_of(x, device, copy)
        if copy and _core._holds_own_copy(capsule):
            copy = None
        tensor = _core._from_capsule(capsule)
    else:
        tensor = _core._from_capsule(x)
    return _converted("from_dlpack", tensor, None, device, copy)


def _capsule_of(x: Any, device: str | None, copy: bool | None) -> Any:
    """Asks the producer for what it can do of `device` and `copy`. The caller does the rest."""
    source = x.__dlpack_device__()[0]
    on_host, on_cuda = source in _DLPACK_HOST_DEVICES, source in _DLPACK_CUDA_DEVICES
    stream = {"stream": _core._stream() or _DLPACK_DEFAULT_STREAM} if on_cuda else {}
    # The CPU is the only other device that the standard expects a producer to export to.
    if device is not None and (Device(device) == "cpu" or not (on_host or on_cuda)):
        if copy is False and not on_host:
            raise InvalidArgument("from_dlpack: another device needs a copy, and copy is False")
        request: dict[str, Any] = {"dl_device": _DLPACK_CPU, "copy": copy}
    elif on_cuda and copy:
        # PyTorch would queue its copy after the event that our stream waits for.
        request = {**stream}
    else:
        request = {**stream, "copy": copy}
    try:
        return x.__dlpack__(max_version=(1, 0), **request)
    except TypeError:  # The producer is older than DLPack 1.0.
        return x.__dlpack__(**stream)
    except BufferError:  # It may refuse to copy, and still share.
        if not copy and "dl_device" not in request:
            raise
        return x.__dlpack__(max_version=(1, 0), **stream)


def asarray(
    x: Any,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    requires_grad: bool = False,
    *,
    copy: bool | None = None,
) -> Tensor:
    """A tensor with the values of a number, nested lists, an array of any library, or a tensor.

    Python's floats give float32, and arrays keep their dtype. Another library's array is copied,
    unless `copy` is False. A tensor is returned as it is if nothing has to change. With
    `requires_grad` the result is a new leaf; otherwise gradients reach the tensors in a list.
    """
    if isinstance(x, Tensor):
        tensor = _converted("asarray", x.detach() if requires_grad else x, dtype, device, copy)
    else:
        source, default = _source_of(x, dtype, may_copy=copy is not False)
        wanted = default if dtype is None else dtype
        tensor = _converted("asarray", source, wanted, device, copy is not False)
        if not requires_grad and _core.is_grad_enabled() and _holds_tracked(x):
            return _stacked(x, tensor)
    return tensor.requires_grad_() if requires_grad else tensor


def _holds_tracked(x: Any) -> bool:
    """Whether nested lists hold a tensor that requires a gradient."""
    if isinstance(x, Tensor):
        return x.requires_grad
    if not isinstance(x, _LISTS) or set(map(type, x)) <= {float, int, bool}:
        return False
    return any(map(_holds_tracked, x))


def _stacked(x: Any, values: Tensor) -> Tensor:
    """`values`, which were read from `x`, by recorded ops."""
    if not _core.is_floating(values.dtype) or not _holds_tracked(x):
        return values
    if isinstance(x, Tensor):
        return _converted("asarray", x, values.dtype, values.device, None)
    return _core.stack([_stacked(part, values[place]) for place, part in enumerate(x)])


def _source_of(x: Any, dtype: DTypeLike | None, may_copy: bool) -> tuple[Tensor, str]:
    """A tensor that may share the memory of `x`, and the dtype that suits its values."""
    import numpy as np

    if isinstance(x, _expr.Expr):
        raise _expr.not_elementwise("asarray")
    is_numpy = isinstance(x, np.ndarray | np.generic)
    if not is_numpy and hasattr(x, "__dlpack__"):
        tensor = from_dlpack(x, copy=None if may_copy else False)
        return tensor, tensor.dtype
    if not may_copy and not (isinstance(x, np.ndarray) and _is_shareable(x)):
        raise InvalidArgument("asarray: these values need a copy, which copy=False forbids")
    try:
        array = np.asarray(x)
    except ValueError as error:
        raise InvalidArgument(f"asarray: the lists are ragged or too deep: {error}") from None
    if dtype is not None and not is_numpy and not hasattr(x, "__array__"):
        _check_fits(array, _dtype.dtype_name("asarray", dtype))
    if dtype is not None and array.dtype.name not in _dtype.NAMES and array.dtype.kind in "iuf":
        is_floating = array.dtype.kind == "f" or _core.is_floating(dtype)
        if not is_floating:
            _check_fits(array, "int64")
        array = array.astype(np.float64 if is_floating else np.int64)
    tensor = _view_of_numpy("asarray", array)
    is_python_float = tensor.dtype == "float64" and not is_numpy and not hasattr(x, "__array__")
    return tensor, "float32" if is_python_float else tensor.dtype


def _check_fits(numbers: NDArray[Any], dtype: str) -> None:
    """An array converts as by `astype`, but Python's numbers never wrap around."""
    import numpy as np

    if "int" in dtype and numbers.dtype.kind in "iuf" and numbers.size > 0:
        limits = np.iinfo(dtype)
        for number in (numbers.min().item(), numbers.max().item()):
            if not limits.min - 1 < number < limits.max + 1:
                raise InvalidArgument(
                    f"asarray: {number} does not fit in {dtype}; use a wider dtype"
                )


def _is_shareable(array: NDArray[Any]) -> bool:
    whole_steps = all(stride % max(array.itemsize, 1) == 0 for stride in array.strides)
    return array.flags.aligned and array.dtype.isnative and whole_steps


def _view_of_numpy(op: str, array: NDArray[Any]) -> Tensor:
    name = array.dtype.name
    if name not in _dtype.NAMES:
        raise DTypeMismatch(
            f"{op}: the values are of type {name}; tenfuse has {', '.join(_dtype.NAMES)}"
        )
    if not _is_shareable(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if name in _NOT_IN_NUMPY:
        array = array.view(f"uint{8 * array.itemsize}")
    return _core._from_capsule(array.__dlpack__(max_version=(1, 0)), name)


def _converted(
    op: str, x: Tensor, dtype: DTypeLike | None, device: str | None, copy: bool | None
) -> Tensor:
    converts = dtype is not None and _dtype.dtype_name(op, dtype) != x.dtype
    moves = device is not None and Device(device) != x.device
    if copy is False and (converts or moves):
        raise InvalidArgument(f"{op}: another dtype or device needs a copy, and copy is False")
    # A GPU may lack the source's dtype, and the CPU has them all.
    if device is not None and moves and Device(device) == "cpu":
        x = x.to(device)
    if dtype is not None and converts:
        x = x.astype(dtype)
    if device is not None and moves:
        x = x.to(device)
    return x.clone() if copy and not (converts or moves) else x


def is_pytorchs(x: object) -> bool:
    """Tells without importing PyTorch."""
    return type(x).__module__.partition(".")[0] == "torch"


def tensor_argument(op: str, x: object) -> Tensor:
    """Serves a function that wants a tensor and was given something else."""
    if isinstance(x, _quantized.QuantizedTensor):
        return _quantized.argument_of(op, x)
    import numpy as np

    if isinstance(x, np.ndarray | np.generic):
        return _view_of_numpy(op, np.asarray(x))
    if isinstance(x, _expr.Expr):
        raise _expr.not_elementwise(op)
    is_torch = is_pytorchs(x)
    advice = "use tenfuse.torch, or from_dlpack" if is_torch else "make one with tenfuse.asarray"
    kind = f"{'torch.' if is_torch else ''}{type(x).__name__}"
    raise TypeError(f"{op}: expected a tensor or a NumPy array, got {kind}; {advice}")


def index_array(x: Any) -> Tensor:
    """Serves a subscript that is a list or a NumPy array."""
    import numpy as np

    try:
        array = np.asarray(x)
    except ValueError as error:
        raise InvalidArgument(f"index: the lists are ragged or too deep: {error}") from None
    if array.dtype.kind == "u":  # Too large an index must not wrap around to a negative one.
        array = np.asarray(np.minimum(array.astype(np.uint64), 2**63 - 1))
    if array.dtype.kind in "iu" or (array.size == 0 and array is not x):
        array = array.astype(np.int64, copy=False)
    indices = _view_of_numpy("index", array)
    return _core._borrowed(indices) if isinstance(x, np.ndarray) else indices


def to_numpy(x: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    """Serves `Tensor.numpy` and `Tensor.__array__`."""
    import numpy as np

    host = x.detach().to("cpu")
    if host.dtype in _NOT_IN_NUMPY:
        host = host.astype("float32")
    is_copy = host.dtype != x.dtype or x.device != "cpu"
    # Autograd cannot see a write through NumPy, so it must not reach what backward reads.
    if copy is False and (is_copy or x.requires_grad):
        raise InvalidArgument("numpy: this tensor needs a copy, which copy=False forbids")
    if not is_copy and (copy or x.requires_grad):
        host = host.clone()
    elif not is_copy:
        host = _core._lent(host)
    return np.asarray(
        np.from_dlpack(host, copy=False), dtype, copy=False if copy is False else None
    )


def array_function(
    _self: Tensor, function: Any, types: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """Serves `Tensor.__array_function__`."""
    import numpy as np

    if not all(issubclass(each, Tensor | np.ndarray) for each in types):
        return NotImplemented
    # The other functions convert a tensor themselves.
    if function.__name__ in _CALL_A_METHOD:
        if arguments and isinstance(arguments[0], Tensor):
            arguments = (to_numpy(arguments[0]), *arguments[1:])
        elif isinstance(keywords.get("a"), Tensor):
            keywords = {**keywords, "a": to_numpy(keywords["a"])}
    return np.empty(0).__array_function__(function, (np.ndarray,), arguments, keywords)


def array_namespace(x: Tensor, *, api_version: str | None = None) -> Any:
    """Serves `Tensor.__array_namespace__`."""
    if api_version is not None and api_version not in _array_api.VERSIONS:
        raise InvalidArgument(
            f"__array_namespace__: there is no version {api_version!r}; "
            f"use one of {', '.join(_array_api.VERSIONS)}"
        )
    return _array_api.namespace_of(x.device)


def to_device(x: Tensor, device: str, /, *, stream: None = None) -> Tensor:
    """Serves `Tensor.to_device`."""
    if stream is not None:
        raise InvalidArgument("to_device: it takes no stream; call it under `tenfuse.stream`")
    return x.to(Device(device))


def to_list(x: Tensor) -> Any:
    """Serves `Tensor.tolist`."""
    return to_numpy(x.detach()).tolist()


def pickled(x: Tensor) -> tuple[Any, ...]:
    """Serves `Tensor.__reduce__`."""
    return unpickled, (x.tobytes(), str(x.dtype), x.shape, str(x.device), x.requires_grad)


def unpickled(
    data: bytes, dtype: str, shape: tuple[int, ...], device: str, requires_grad: bool
) -> Tensor:
    """The inverse of `pickled`. Pickles name this function, so it must stay where it is."""
    return asarray(_core._from_bytes(data, dtype, shape), None, device, requires_grad)


def deep_copy(x: Tensor, memo: dict[int, Any]) -> Tensor:
    """Serves `Tensor.__deepcopy__`."""
    copy = asarray(x.detach(), requires_grad=x.requires_grad, copy=True)
    if x.is_leaf and x.grad is not None:
        copy.grad = x.grad.detach().clone()
    return copy
