"""`torch.compile(model, backend="tenfuse")`. PyTorch finds it through the package's entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint, noop_context_fn

from tenfuse.torch._kernels_ahead import compile_ahead
from tenfuse.torch._matcher import fuse_graph


def compile_graph(
    graph: GraphModule, inputs: Sequence[Any], options: dict[str, bool] | None = None
) -> Callable[..., Any]:
    """Fuses what the matcher finds. All else runs as PyTorch's eager ops.

    `options={"loss": False}` is as for `fuse_modules`.
    """
    if unknown := set(options or ()) - {"loss"}:
        raise TypeError(f"the tenfuse backend has the option 'loss' alone, not {sorted(unknown)}")
    fuse_graph(graph, inputs, (options or {}).get("loss", True))
    for module in graph.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                    node.target, node.kwargs = _checkpointed, {}
            module.recompile()

    def run_graph(*values: Any) -> Any:
        compile_ahead(graph, values)
        return graph.forward(*values)

    return run_graph


def _checkpointed(body: GraphModule, *args: Any) -> Any:
    """Dynamo's own operator leaves the random state to Inductor: dropout would draw a new mask."""
    context_fn = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(body, *args, use_reentrant=False, context_fn=context_fn)
