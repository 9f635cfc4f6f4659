"""The route of a block with a `forward` of its own, which is traced at its first call.

Dynamo's front end does the tracing. It guards on whatever the Python code read, and replays that
code's side effects. It does not notice a hook that comes later, so the route looks for those.
"""

from __future__ import annotations

import itertools
import threading
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch._ops import HigherOrderOperator
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from tenfuse.torch._checkpoints import agreed, has_saving_hooks
from tenfuse.torch._departures import departure
from tenfuse.torch._guards import (
    OwnMode,
    constant_in_graphs,
    is_intercepted,
    is_ordinary,
    is_small,
    is_waiting_for_a_loss,
    is_watched,
)
from tenfuse.torch._kv_cache import CacheFocus, focus_on
from tenfuse.torch._output_hooks import has_output_hooks, without_idle_hooks
from tenfuse.torch._takeover import Route, renewed

_CONSTANTS = (type(None), bool, int, float, str)
_DYNAMO_SETTINGS = {
    # A graph is matched whole, with its numbers in sight.
    "optimize_ddp": False,
    "specialize_float": True,
    # No guard is traded for speed.
    "skip_fsdp_guards": False,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "suppress_errors": False,
    # These would draw from PyTorch's stream, and raise another error.
    "use_numpy_random_stream": True,
    "rewrite_assert_with_torch_assert": False,
}
_MOST_TRACES = 32
_UNTRACED = "with our attention alone"
_NO_FOCUS = nullcontext()
_serial_numbers = itertools.count()
_this_thread = threading.local()


@constant_in_graphs
def is_tracing_a_block() -> bool:
    """Whether Dynamo is at work for a route, rather than for the user."""
    return getattr(_this_thread, "is_tracing", False)


class _Declined(Exception):
    """Makes Dynamo drop its graph, so that the block's own code runs."""


def _entry(forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return forward(module, *args, **kwargs)
    return NotImplemented  # No graph's guards held, and nothing has run.


def _untraced(forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """The block's own code, but for attention where that must be repeatable."""
    # A mode switches off the fast path of PyTorch's layers, which a nested tensor needs.
    if not torch.are_deterministic_algorithms_enabled() or any(
        isinstance(x, torch.Tensor) and not is_ordinary(x) for x in (*args, *kwargs.values())
    ):
        return forward(module, *args, **kwargs)
    from tenfuse.torch._sdpa import AttentionMode

    with AttentionMode():
        return forward(module, *args, **kwargs)


class _Graphs:
    """The graphs of blocks that are alike. Dynamo keeps each on its own entry's code object."""

    def __init__(self) -> None:
        # By this name Dynamo knows which sizes have varied.
        self.name = f"fused_block_{next(_serial_numbers)}"
        self.entries: list[Any] = []
        self.runs = 0
        self.declined: set[Hashable] = set()
        """The kinds of call that got no graph."""
        self.findings: dict[str, None] = {}

    def run(
        self, forward: Any, module: nn.Module, args: Any, kwargs: Any, focus: CacheFocus | None
    ) -> Any:
        # A newer graph is more general, and a checkpoint must find again the one that it ran.
        for entry in self.entries if has_saving_hooks() else reversed(self.entries):
            with focus or _NO_FOCUS:
                result = entry(forward, module, args, kwargs)
            if result is not NotImplemented:
                return result
        if (kind := _kind_of_call(args, kwargs)) in self.declined:
            return _untraced(forward, module, args, kwargs)
        if len(self.entries) + len(self.declined) >= _MOST_TRACES:
            self.findings[f"left in calls unlike those of its {_MOST_TRACES} traces"] = None
            return _untraced(forward, module, args, kwargs)
        runs, reason = self.runs, "Dynamo is switched off"
        entry = renewed(_entry, dict(globals()), self.name)
        try:
            _this_thread.is_tracing = True
            settings = _DYNAMO_SETTINGS | {"allow_unspec_int_on_nn_module": focus is not None}
            with torch._dynamo.config.patch(settings), focus or _NO_FOCUS:
                compiled = torch.compile(entry, backend=self._compile, fullgraph=True)
                result = compiled(forward, module, args, kwargs)
            if result is not NotImplemented:
                if self.runs == runs:  # The block has no tensor op at all.
                    self.declined.add(kind)
                return result
        except Exception as error:
            if self.runs > runs:  # The graph ran, so the error is the block's own.
                raise
            reason = _reason(error)
        finally:
            _this_thread.is_tracing = False
            if self.runs > runs:
                self.entries.append(torch._dynamo.run(entry))
        # If the arguments were at fault, this raises, and the next call is traced again.
        result = _untraced(forward, module, args, kwargs)
        self.declined.add(kind)
        self.findings[f"left: {reason}"] = None
        return result

    def _compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        # They import SymPy, which takes too long for a program that traces nothing.
        from tenfuse.torch._kernels_ahead import compile_ahead
        from tenfuse.torch._matcher import fuse_graph

        # Run eagerly, these differ from the code that they stand for.
        if any(isinstance(node.target, HigherOrderOperator) for node in graph.graph.nodes):
            raise _Declined("it calls a checkpoint, an autograd.Function or the like")
        if not (found := fuse_graph(graph, inputs)):
            raise _Declined("nothing in it matches a fused kernel")
        if reason := departure():
            raise _Declined(reason)
        calls = [f"{call} ({n} times)" if n > 1 else call for call, n in Counter(found).items()]
        self.findings[f"fused: {'; '.join(calls)}"] = None

        def run_graph(*values: Any) -> Any:
            self.runs += 1
            if self.runs == 1:
                compile_ahead(graph, values)
            return graph.forward(*values)

        return run_graph


def _kind_of_call(args: Any, kwargs: Any) -> tuple[Any, ...]:
    """What tends to choose a block's branches, and whether the compiler is switched off."""
    flags: list[Any] = [x if type(x) is bool else type(x) for x in (*args, *kwargs.values())]
    return *flags, *kwargs, torch._dynamo.eval_frame._stance.stance


def _reason(error: Exception) -> str:
    if isinstance(cause := getattr(error, "inner_exception", None), _Declined):
        return str(cause)
    first_line = str(cause or error).strip().partition("\n")[0]
    if isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
        reason = f"the matcher failed on it ({type(cause).__name__}: {first_line})"
        warnings.warn(f"fuse_modules: a block runs unfused, as {reason}", RuntimeWarning, 2)
        return reason
    return f"it cannot be traced as one graph ({first_line})"


class GraphCache(dict[Hashable, _Graphs]):
    """The graphs of one model's blocks. A copy of the model starts with none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphCache, ()


class TracedRoute(Route):
    def __init__(self, shared: GraphCache) -> None:
        self.shared = shared
        self.by_state = GraphCache()
        self.last_refusal: str | None = None

    def run(self, forward: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(module, *args, **kwargs)
        if isinstance(_get_current_function_mode(), OwnMode):
            with _pop_mode_temporarily():
                return self.run(forward, module, args, kwargs)
        if is_watched():
            agreed(self, None)
            return forward(module, *args, **kwargs)
        state: list[Any] = [forward, module.training]
        child = _add_children(module, state)
        if child is None or not has_output_hooks(child):
            return self._run(forward, module, args, kwargs, state, child)
        with without_idle_hooks(module):
            child = _add_children(module, state := state[:2])
            return self._run(forward, module, args, kwargs, state, child)

    def _run(
        self, forward: Any, module: nn.Module, args: Any, kwargs: Any, state: Any, child: Any
    ) -> Any:
        graphs, focus = self._choose(module, (*args, *kwargs.values()), state, child)
        if agreed(self, graphs) is None:
            return forward(module, *args, **kwargs)
        if isinstance(graphs, _Graphs):
            return graphs.run(forward, module, args, kwargs, focus)
        return _untraced(forward, module, args, kwargs)

    def _choose(
        self, module: nn.Module, arguments: Any, state: list[Any], child: nn.Module | None
    ) -> tuple[_Graphs | str | None, CacheFocus | None]:
        """`state` and `child` are from `_add_children`."""
        is_autocast = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        state += torch.is_grad_enabled(), is_autocast
        state.append(is_deterministic := torch.are_deterministic_algorithms_enabled())
        others, focus = [x for x in arguments if not _is_plain(x)], None
        state.append(bool(others))
        if not is_deterministic and _are_small(arguments):
            self.last_refusal = "its input is so small that PyTorch's own ops are faster"
        elif child is not None:
            self.last_refusal = (
                "it holds the head, which waits for the loss"
                if is_waiting_for_a_loss(child)
                else f"a {type(child).__name__} in it has a hook or a replaced forward"
            )
        elif has_saving_hooks() and _must_wait_for_cuda():
            self.last_refusal = "a trace would start CUDA, which a checkpoint forbids"
        elif others and (focus := focus_on(module, others)) is None:
            self.last_refusal = (
                "it was given more than tensors, constants and a DynamicCache with an entry for it"
            )
        else:
            self.last_refusal = None
            return self._graphs(module, tuple(state)), focus
        return _UNTRACED if is_deterministic else None, None

    def describe(self, module: nn.Module) -> list[str]:
        lines = [*dict.fromkeys(x for graphs in self.by_state.values() for x in graphs.findings)]
        if self.last_refusal:
            lines.append(f"left at its last call: {self.last_refusal}")
        return lines

    def _graphs(self, module: nn.Module, state: Hashable) -> _Graphs:
        if state not in self.by_state:
            key = state, _likeness(module)
            if key not in self.shared:
                self.shared[key] = _Graphs()
            self.by_state[state] = self.shared[key]
        return self.by_state[state]


def _add_children(module: nn.Module, state: list[Any]) -> nn.Module | None:
    """Appends what each descendant runs, and stops at one whose call is intercepted."""
    for child in module._modules.values():
        if child is not None:
            state += type(child).__call__, type(child).forward, child.training
            if is_intercepted(child):
                return child
            if child._modules and (found := _add_children(child, state)) is not None:
                return found
    return None


def _must_wait_for_cuda() -> bool:
    """Dynamo starts CUDA even for a model on the CPU. A recomputation may, and so does it here."""
    if torch.cuda.is_initialized() or not torch.cuda.is_available():
        return False
    if torch._C._current_graph_task_id() < 0:
        return True
    torch.cuda.init()
    return False


def _are_small(values: Any) -> bool:
    tensors = [x for x in values if is_ordinary(x)]
    return bool(tensors) and all(is_small(x, x.numel()) for x in tensors)


def _is_plain(x: Any) -> bool:
    return type(x) in _CONSTANTS or is_ordinary(x) or (type(x) is tuple and all(map(_is_plain, x)))


def _likeness(block: nn.Module) -> Hashable:
    """What blocks with the same graph tend to share. Only the guards decide that they do."""
    settings = [
        value if type(value) in (bool, float, str) else getattr(value, "__name__", None)
        for module in block.modules()
        for value in vars(module).values()
        if type(value) in (bool, float, str) or callable(value)
    ]
    return *settings, *[x.shape for x in block.parameters() if is_ordinary(x)]
