"""What `jit` needs from TensorFlow. The executable is a graph, which raises its own errors."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDefLibrary
from tensorflow.core.function.polymorphism.function_type import from_structured_signature
from tensorflow.python.eager.context import global_seed
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.ops.handle_data_util import copy_handle_data
from tensorflow.python.ops.resource_variable_ops import variable_accessed
from tensorflow.python.saved_model.function_deserialization import load_function_def_library

TAKES_NUMPY = False
RunTimeError = tf.errors.InvalidArgumentError


class Saved(NamedTuple):
    library: bytes
    name: str
    tensors: list[int]  # The function takes these inputs, and then the handles of these others.
    variables: list[int]

    def reworded(self, changes: Callable[[str], str]) -> "Saved":
        library = FunctionDefLibrary.FromString(self.library)
        for texts in _messages(library):
            texts[0] = changes(texts[0].decode()).encode()
        return self._replace(library=library.SerializeToString())


def _nodes(library: Any) -> Iterator[Any]:
    return (node for function in library.function for node in function.node_def)


def _messages(library: Any) -> Iterator[Any]:
    texts = (node.attr["value"].tensor.string_val for node in _nodes(library) if node.op == "Const")
    return (text for text in texts if text and b"(raised at " in text[0])


def _variable(value: Any) -> Any:
    """TensorFlow's own variable, also from inside one of Keras's; otherwise None."""
    if type(value).__module__.startswith("keras.") and "Variable" in type(value).__name__:
        value = getattr(value, "_value", None)
    return value if isinstance(value, tf.Variable) else None


def describe(value: Any) -> object:
    if _variable(value) is not None:
        return type(value).__name__, str(value.shape), str(value.dtype), value.trainable
    return (str(value.shape), value.dtype.name) if isinstance(value, tf.Tensor) else None


def signature(value: Any) -> list[str]:
    if isinstance(value, tf.Tensor):
        return ["{}._shape_tuple()", "{}._datatype_enum()"]
    return ["{}.shape", "{}.dtype", "{}.trainable"]


def has_stand_in(value: Any) -> bool:
    return isinstance(value, tf.Tensor)


def is_symbolic(value: Any) -> bool:
    return bool(tf.is_symbolic_tensor(value))


def is_transformed() -> bool:
    return False


def context() -> object:
    return steps_aside(), global_seed()  # A graph holds the seed.


def settings() -> dict[str, str]:
    """A graph is placed on devices, and optimized, by the process that runs it."""
    return {
        "the version of `tensorflow`": tf.__version__,
        "a setting of TensorFlow, the seed,": repr(global_seed()),
    }


def steps_aside() -> bool:
    return not tf.executing_eagerly() or bool(tf.config.functions_run_eagerly())


def error_code(array: Any) -> int:
    return int(array)


class Traced:
    reports = ()

    def __init__(self, body: Callable[..., list[Any]], inputs: list[Any]) -> None:
        self.inputs = inputs
        self.tensors = [i for i, value in enumerate(inputs) if has_stand_in(value)]

        def program(*tensors: Any) -> list[Any]:
            given = dict(zip(self.tensors, tensors, strict=True))
            stand_ins = [given.get(i, value) for i, value in enumerate(inputs)]
            outputs = body(stand_ins, lambda value: isinstance(value, tf.Tensor | tf.Variable))
            # The last one is there because a function with no outputs is called differently.
            return [*map(tf.convert_to_tensor, outputs), tf.constant(0)]

        types = [tf.TensorSpec(inputs[i].shape, inputs[i].dtype) for i in self.tensors]
        self.function = tf.function(program, autograph=False).get_concrete_function(*types)
        self.library = self.function.graph.as_graph_def().library
        self.library.function.append(self.function.function_def)
        self.messages = [texts[0].decode() for texts in _messages(self.library)]

    def compile(self) -> tuple[Any, Any]:
        variables = ((i, _variable(value)) for i, value in enumerate(self.inputs))
        places = {id(variable.handle): i for i, variable in variables if variable is not None}
        captured = self.function.captured_inputs
        order = [places.get(id(tensor), tensor) for tensor in captured]
        run = _runner(self.function, self.tensors, order)
        if any(type(i) is not int for i in order) or any(map(_needs_python, _nodes(self.library))):
            return run, None
        name = self.function.function_def.signature.name
        return run, Saved(self.library.SerializeToString(), name, self.tensors, order)


trace = Traced


def _needs_python(node: Any) -> bool:
    gradient = node.attr["_gradient_op_type"].s if "_gradient_op_type" in node.attr else b""
    return "PyFunc" in node.op or gradient.startswith(b"CustomGradient")


def _runner(function: Any, tensors: list[int], captured: list[Any]) -> Callable[..., Any]:
    """`captured` has the position of each variable among the inputs, or else a fixed tensor."""
    inner = function.inputs[len(tensors) :]
    unknown = [(i, tensor) for i, tensor in zip(captured, inner, strict=True) if type(i) is int]
    fixed = [v for v in function.graph.variables if any(v.handle is t for t in captured)]
    function.graph.variables = fixed  # A tape is to watch those of each call, not of the first.

    def handle(value: Any) -> Any:
        variable_accessed(variable := _variable(value))
        return variable.handle

    def run(*inputs: Any) -> Any:
        for position, tensor in unknown:  # Gradients need the types behind the handles.
            copy_handle_data(_variable(inputs[position]).handle, tensor)
        unknown.clear()
        handles = [handle(inputs[i]) if type(i) is int else i for i in captured]
        return function._call_flat([inputs[i] for i in tensors], handles)

    return run


def load(saved: Saved) -> Callable[..., Any]:
    functions = load_function_def_library(FunctionDefLibrary.FromString(saved.library))
    graph = functions[saved.name].graph
    graph.structured_outputs = list(graph.outputs)  # A loaded function would give none.
    kind = from_structured_signature((tuple(graph.inputs), {}), graph.structured_outputs)
    function = ConcreteFunction.from_func_graph(graph, kind, attrs=None)
    return _runner(function, saved.tensors, saved.variables)
