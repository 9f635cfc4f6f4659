"""Runs one ONNX node on tenfuse's tensors. All arithmetic is tenfuse's, on the inputs' device."""

# Importing these fills the table of operators.
from onnx_adapter import elementwise, indexing, layers, reductions, sampling, windows  # noqa: F401
from onnx_adapter.node import OPERATORS, Inexpressible, run, tensor_of

__all__ = ["OPERATORS", "Inexpressible", "run", "tensor_of"]
