"""Calls of NumPy and the frameworks, and the attributes of their arrays."""

from collections.abc import Sequence
from dataclasses import replace

from stagelift.analysis.types import calls, catalog, iterators, sequences
from stagelift.analysis.types.context import Arguments, Context
from stagelift.analysis.types.heap import boxes, held, reachable
from stagelift.analysis.types.lattice import (
    ANY,
    ANYTHING,
    BOOL,
    FLOAT,
    INT,
    NEVER,
    NONE,
    NUMPY,
    OBJECT,
    Array,
    Library,
    Method,
    Shape,
    Tensor,
    Type,
    derived,
    of,
    strongest,
)
from stagelift.analysis.types.names import imported


def framework_of(name: str) -> str | None:
    return catalog.FRAMEWORKS.get(name.partition(".")[0])


def tensor_class(name: str) -> str | None:
    """The framework, if `name` is its class of tensors."""
    return framework_of(name) if name.rpartition(".")[2] in catalog.TENSOR_CLASSES else None


def combined(
    context: Context,
    operands: Sequence[Tensor],
    shape: Shape | None = None,
    *,
    framework: str = "",
    tree: bool = False,
    differentiable: bool = True,
) -> Tensor:
    """The tensor that an operation on `operands` gives."""
    framework = framework or next((t.framework for t in operands if t.framework), "")
    traced = context.mode in ("traced", "converted") or any(t.traced for t in operands)
    return Tensor(framework, traced, differentiable and any(t.grad for t in operands), shape, tree)


def member(context: Context, library: Library, name: str) -> Type:
    """An attribute of a module or a class, or of an object that a framework made."""
    if not library.name.endswith("()") or context.node is context.called:
        return imported(f"{library.name}.{name}")
    if name in catalog.WEIGHTS:
        return of(Tensor(framework_of(library.name) or "")) | NONE
    return ANYTHING


def attribute(context: Context, array: Tensor | Array, name: str) -> Type:
    if name == "shape":  # TensorFlow has a class of its own for it.
        is_tuple = getattr(array, "framework", "") != "tensorflow"
        return context.collection("tuple", INT) if is_tuple else OBJECT
    if name == "size" and getattr(array, "framework", "") == "torch":
        return of(Method(array, name))
    if name in catalog.METADATA:
        return INT if name in catalog.SIZES else OBJECT
    if isinstance(array, Array):
        return of(array if name in catalog.VIEWS else Method(array, name))
    is_called = context.node is context.called
    if name in catalog.VIEWS or (name in catalog.PARTS and not is_called):
        differentiable = name not in catalog.NO_GRADIENT
        view = of(combined(context, [array], differentiable=differentiable))
        return view | ANYTHING if name == "grad" or (array.tree and name == "data") else view
    is_method = name in catalog.METHODS or (is_called and not array.tree)
    return of(Method(array, name)) if is_method else ANYTHING


def call_method(context: Context, array: Tensor | Array, name: str, arguments: Arguments) -> Type:
    arguments = arguments.after(of(array))
    if isinstance(array, Array):
        return call_numpy(context, name, arguments)
    if name == "requires_grad_":
        return of(replace(array, grad=arguments.get(1, "requires_grad") is None))
    return _operation(context, array.framework, name, arguments)


def call_numpy(context: Context, name: str, arguments: Arguments, random: bool = False) -> Type:
    """On traced values, NumPy's functions become the framework's own."""
    given = reachable(context.frame, *arguments.all())
    if name in catalog.STATIC or name in catalog.SIZES:
        return _static(context, name)
    if name in ("RandomState", "default_rng") or name.endswith(("vectorize", "errstate")):
        calls.escape(context, *arguments.all())
        return of(context.new("opaque"))
    if context.mode == "converted" and any(part.tensors for part in given):
        return _operation(context, "", name, arguments)
    cause = context.staged(held(context.frame, *arguments.all()))
    cause |= context.guard if random else NEVER
    if name in catalog.READS or name in catalog.SEVERAL:
        return (NUMPY if name == "item" else OBJECT).under(cause)
    if context.mode == "converted" and any(ANY in part.atoms for part in given):
        return derived(ANYTHING, *given)
    return of(Array(name in catalog.NUMPY_CREATORS and not random)).under(cause)


def call(context: Context, framework: str, name: str, arguments: Arguments) -> Type:
    *path, last = name.split(".")
    if last.endswith("()"):
        return _apply_layer(context, framework, last, arguments)
    if path and path[-1].endswith("()"):
        same = last in catalog.SAME_LAYER
        return of(Library(".".join(path))) if same else guess(context, framework, arguments, last)
    if (framework, last) == ("torch", "ModuleDict"):
        return iterators.dictionary(context, last, arguments)
    if last in ("ModuleList", "Sequential", "ParameterList") and framework == "torch":
        return _layer_list(context, last, arguments)
    if last.startswith(("is_", "are_")) and last not in {*catalog.READS, *catalog.ELEMENTWISE}:
        return BOOL.under(
            context.staged(held(context.frame, *arguments.all())) if "math" in path else NEVER
        )
    static = last in catalog.STATIC and (framework, last) != ("tensorflow", "shape")
    if static or not catalog.PYTHON_MODULES.isdisjoint(path) or last.startswith(("get_", "set_")):
        return _static(context, last)
    if last in catalog.SIZES and framework != "tensorflow":
        return INT
    if last in ("Variable", "Param", "BatchStat"):
        return _operation(context, framework, last, arguments)
    if last[0].isupper() and not last.endswith(("Tensor", *catalog.TENSOR_CLASSES, "PRNGKey")):
        calls.escape(context, *arguments.all())
        computes = not catalog.OBJECT_MODULES.isdisjoint([*path, last])
        return of(Library(f"{name}()")) if computes else ANYTHING
    if _gives_arrays(framework, path, last):
        return _operation(context, framework, last, arguments)
    if path == ["optax"] and not held(context.frame, *arguments.all()).level:
        calls.escape(context, *arguments.all())
        return of(Library(f"{name}()"))  # an optimiser or a schedule
    if catalog.COMPUTING_MODULES.isdisjoint(path) or "_src" in path:
        return calls.unknown(context, arguments)
    return guess(context, framework, arguments, last)


def guess(context: Context, framework: str, arguments: Arguments, name: str = "") -> Type:
    """What no table describes. Given tensors, a framework is taken to give tensors."""
    given = reachable(context.frame, *arguments.all())
    operands = [tensor for part in given for tensor in part.tensors]
    result = calls.unknown(context, arguments)
    computes = (operands or name in catalog.SOURCES) and name not in catalog.DESCRIBERS
    if context.mode != "converted" or not computes:  # A fault in other code needs certainty.
        return result
    return derived(result | of(combined(context, operands, framework=framework, tree=True)), *given)


def _gives_arrays(framework: str, path: list[str], name: str) -> bool:
    if name.startswith("_") or name in ("load", "compile"):
        return False
    if len(path) == 1:
        return framework != "jax" or name in catalog.SEVERAL
    # Beside its public functions, a framework's private modules hold helpers of every kind.
    return not catalog.ARRAY_MODULES.isdisjoint(path[-1:] if "_src" in path else path)


def _static(context: Context, name: str) -> Type:
    if name in ("shape", "size", "stride", "broadcast_shapes"):
        return context.collection("tuple", INT) | (INT if name in ("size", "stride") else NEVER)
    return INT if name in catalog.SIZES else OBJECT


def _layer_list(context: Context, name: str, arguments: Arguments) -> Type:
    box = context.new("list", name=name)
    for given in arguments.all():
        context.fill(
            box, None, given if name == "Sequential" else sequences.iterate(context, given).item
        )
    return of(box)


def _apply_layer(context: Context, framework: str, name: str, arguments: Arguments) -> Type:
    calls.escape(context, *(a.having(boxes(a, "dict", "object")) for a in arguments.all()))
    operands = [t for part in reachable(context.frame, *arguments.all()) for t in part.tensors]
    is_tree = not any(word in name for word in catalog.SIMPLE_LAYERS)
    result = combined(context, operands, framework=framework, tree=is_tree)
    learns = framework == "torch" and name.startswith(("Linear", "Conv", "Embedding"))
    return derived(of(replace(result, grad=learns or result.grad)), *arguments.all())


def _operation(context: Context, framework: str, name: str, arguments: Arguments) -> Type:
    given = reachable(context.frame, *arguments.all())
    operands = [tensor for part in given for tensor in part.tensors]
    first = arguments.get(0) or NEVER
    if name in catalog.STATIC - {"shape", "type"} or name.startswith("is_contig"):
        return _static(context, name)
    if name in catalog.SIZES and (framework != "tensorflow" or name != "size"):
        if name != "size":
            return INT
        return INT if arguments.get(1, "dim") else context.collection("tuple", INT)
    if name in catalog.READS or (framework == "torch" and name in catalog.TORCH_READS):
        return _read(context, catalog.READS.get(name, "bool"), strongest(*given))
    if name in ("is_floating_point", "is_complex"):
        return BOOL
    alone = len(arguments.all()) == 1
    tree = name in catalog.SEVERAL or (name == "where" and alone)
    tree |= framework == "torch" and name in catalog.TORCH_PAIRS and (not alone or name == "sort")
    shape: Shape | None = None
    if name in catalog.REDUCTIONS and alone:
        shape = ()
    elif name in catalog.ELEMENTWISE and first.is_tensor and "shape" not in arguments.keywords:
        shape = first.tensors[0].shape if first.only else None
    elif name in catalog.CREATORS:
        shape = _shape(context, arguments, spread=framework == "torch" and name != "full")
    result = combined(
        context,
        operands,
        shape,
        framework=framework,
        tree=tree,
        differentiable=name not in catalog.NO_GRADIENT,
    )
    wanted = arguments.keywords.get("requires_grad")
    if wanted is not None or name == "Parameter":
        result = replace(
            result, grad=framework == "torch" and (not wanted or wanted.constant is True)
        )
    return derived(of(result), *given)


def _read(context: Context, kind: str, tensor: Type) -> Type:
    cause = context.staged(tensor)
    if kind == "array":
        return derived(of(*tensor.tensors), tensor) if cause.level else of(Array(True))
    if kind == "list":
        return derived(ANYTHING, tensor)
    return (BOOL if kind == "bool" else BOOL | INT | FLOAT).under(cause)


def _shape(context: Context, arguments: Arguments, spread: bool) -> Shape | None:
    first = arguments.get(0, "shape") or NEVER
    sizes = sequences.exact_items(context, first) if boxes(first) else None
    if sizes is None:
        sizes = arguments.positional if spread and arguments.more is None else [first]
    constants = [size.constant for size in sizes]
    known = [constant for constant in constants if isinstance(constant, int)]
    return tuple(known) if known == constants and (known or boxes(first)) else None
