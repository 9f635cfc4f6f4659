"""The table of operators, and the way from a node to a call.

An operator is a function of the node's inputs, with None for an absent one. It gets by keyword each
attribute that it names, or else the schema's default or None; `device`; and `outputs`, their count.
"""

import inspect

import onnx

import tenfuse as tn

OPERATORS = {}


class Inexpressible(Exception):
    """A case needs something that tenfuse lacks."""


def operator(function):
    OPERATORS[function.__name__] = function
    return function


def dtype_of(code):
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    if name not in list(tn.DType):
        raise Inexpressible(f"tenfuse has no {onnx.TensorProto.DataType.Name(code).lower()}")
    return name


def tensor_of(array, device):
    dtype = dtype_of(onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
    if (dtype, device) == ("float64", "webgpu"):
        raise Inexpressible("WebGPU has no float64")
    if "float" in dtype and dtype != "float64":
        return tn.asarray(array.astype("float32"), dtype=dtype).to(device)
    return tn.asarray(array.copy(), device=device)


def wide(x):
    """A half as float32, so that several steps round once."""
    return x.astype(tn.compute_type(x.dtype))


def along(values, axis, rank):
    """A vector, shaped to broadcast along `axis`."""
    return values.reshape([-1 if each == axis % rank else 1 for each in range(rank)])


def value_of(attribute, device):
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return tensor_of(onnx.numpy_helper.to_array(value), device)
    return value.decode() if isinstance(value, bytes) else value


def run(model, inputs, device):
    """The outputs of the model's one node."""
    (node,) = model.graph.node
    function = OPERATORS[node.op_type]
    schema = onnx.defs.get_schema(node.op_type, model.opset_import[0].version, node.domain)
    defaults = [
        each.default_value for each in schema.attributes.values() if each.default_value.name
    ]
    known = {each.name: value_of(each, device) for each in (*defaults, *node.attribute)}
    known |= {"device": device, "outputs": len(node.output)}
    wanted = inspect.getfullargspec(function).kwonlyargs
    given = iter(inputs)
    results = function(
        *(next(given) if name else None for name in node.input),
        **{name: known.get(name) for name in wanted},
    )
    results = [results] if isinstance(results, tn.Tensor) else results
    return [result for result, name in zip(results, node.output, strict=False) if name]
