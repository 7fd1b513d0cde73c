"""What to digest in place of a value whose attributes do not tell its content.

Types are listed by name, so that no library is imported for them.
"""

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from blake3 import blake3

from stagelift.source.modules import package_of

T = TypeVar("T")
_PARALLEL_BYTES = 4 << 20
_CHUNK_ITEMS = 1 << 16
# These hold addresses or compiled functions, or change when a layer is only called.
_KERAS_BOOKKEEPING = (
    r"_(jit_compile|called|loss_ids|\w*nodes|\w+_by_depth|nnx_\w+|self_\w+|(in|out)puts(_struct)?)"
    r"|(train|test|predict)_function|history|stop_\w+"
)


class Recipe(NamedTuple):
    content: Callable[[Any], object]
    frozen: bool = False  # The content never changes, so neither aliasing nor a recheck matters.
    whole: bool = False  # It also covers the attributes that a subclass of the user's adds.


_registered: dict[type, Recipe] = {}


def register_digest(cls: type[T], content: Callable[[T], object]) -> None:
    """Digest instances of `cls` and of its subclasses by what `content` returns for them."""
    if not isinstance(cls, type) or not callable(content):
        raise TypeError("register_digest takes a class and a function of one of its instances")
    _registered[cls] = Recipe(content, whole=True)
    recipe_for.cache_clear()


def class_name(cls: type) -> str:
    """Such as "torch.Module": libraries move classes between their own modules."""
    return f"{package_of(cls.__module__)}.{cls.__name__}"


@functools.lru_cache(maxsize=1024)
def recipe_for(cls: type) -> Recipe | None:
    for base in cls.__mro__:
        name = class_name(base)
        recipe = _registered.get(base) or _RECIPES.get(name)
        if recipe := recipe or (_TYPING if name.startswith("typing.") and base is cls else None):
            return recipe
    return None


def hasher_for(size: int, key: bytes | None = None) -> blake3:
    threads = min(os.cpu_count() or 1, 8) if size >= _PARALLEL_BYTES else 1
    return blake3(key=key, max_threads=threads) if key else blake3(max_threads=threads)


def hash_buffer(buffer: Any) -> bytes:
    return hasher_for(len(buffer)).update(buffer).digest()


def _elements(array: Any) -> object:
    """The shape, type and elements of a NumPy array, read where they lie."""
    numpy = sys.modules["numpy"]
    array = numpy.asarray(array)
    dtype = array.dtype
    head = (dtype.str if dtype.isbuiltin == 1 else repr(dtype)), array.shape, array.flags.fnc
    if dtype.hasobject:
        return head, array.ravel().tolist()
    if array.flags.fnc:
        array = array.T
    if not array.nbytes:
        return head
    if array.flags.c_contiguous:
        return head, hash_buffer(array.reshape(-1).view("u1").data)
    hasher = blake3()
    flags = ["external_loop", "buffered"]
    for chunk in numpy.nditer(array, flags, order="C", buffersize=_CHUNK_ITEMS):
        hasher.update(numpy.ascontiguousarray(chunk).view("u1").data)
    return head, hasher.digest()


def _torch_tensor(tensor: Any) -> object:
    torch = sys.modules["torch"]
    data = tensor.detach()
    head = str(data.dtype), tuple(data.shape), str(data.device), str(data.layout)
    state = tensor.requires_grad, tensor.grad if tensor.is_leaf else None, vars(tensor) or None
    if data.is_meta:
        return head, state
    if data.is_quantized:
        return head, data.int_repr(), data.dequantize()
    if data.layout != torch.strided:
        data = data.to_sparse_coo().coalesce()
        return head, state, data.indices(), data.values()
    flat = data.cpu().resolve_conj().resolve_neg().contiguous()
    flat = flat.as_strided((flat.numel(),), (1,))
    return head, state, data.is_contiguous(), hash_buffer(flat.view(torch.uint8).numpy().data)


def _pandas_values(column: Any) -> object:
    dtype = column.dtype
    if isinstance(dtype, sys.modules["numpy"].dtype):
        return _elements(column.to_numpy())
    if dtype.name == "category":
        return _pandas_index(dtype.categories), dtype.ordered, _elements(column.array.codes)
    if hasattr(column.array, "asi8"):
        return str(dtype), _elements(column.array.asi8)
    return repr(dtype), column.tolist()


def _pandas_index(index: Any) -> object:
    frequency = getattr(index, "freqstr", None)
    if hasattr(index, "levels"):
        levels = [_pandas_index(level) for level in index.levels]
        return tuple(index.names), levels, [_elements(codes) for codes in index.codes]
    return type(index).__name__, index.name, frequency, _pandas_values(index)


def _pandas_frame(frame: Any) -> object:
    columns = [_pandas_values(column) for _, column in frame.items()]
    return _pandas_index(frame.columns), _pandas_index(frame.index), columns, dict(frame.attrs)


def _polars_series(series: Any) -> object:
    dtype = series.dtype
    numeric = dtype.is_integer() or dtype.is_float() or dtype.is_temporal()
    if numeric and not series.has_nulls() and "128" not in str(dtype):
        return series.name, str(dtype), _elements(series.to_physical().to_numpy())
    # Python's own times stop at microseconds.
    timed = any(word in str(dtype) for word in ("Datetime", "Duration", "Time"))
    return series.name, str(dtype), series.to_list(), timed and series.to_physical().to_list()


def _jit_options(info: Any) -> object:
    """All but the function's place in its file and its signature."""
    return tuple(value for name, value in info._asdict().items() if not name.startswith("fun_"))


def _keras_layer(layer: Any) -> object:
    wiring = layer.get_config() if hasattr(layer, "_operations") else None
    kept = {k: v for k, v in vars(layer).items() if not re.fullmatch(_KERAS_BOOKKEEPING, k)}
    return wiring, kept


def _stream(stream: Any) -> object:
    if stream.closed or any(stream is s for s in (sys.stdout, sys.stderr)):
        return stream.closed
    if not hasattr(stream, "getvalue"):
        raise TypeError("it is an open file; pass its path")
    return stream.getvalue(), stream.tell()


def _context_variable(variable: Any) -> object:
    try:
        return variable.name, variable.get()
    except LookupError:
        return variable.name


def _refuse(reason: str) -> Recipe:
    def content(value: object) -> object:
        raise TypeError(reason)

    return Recipe(content)


def _attributes(*names: str, frozen: bool = True) -> Recipe:
    return Recipe(lambda value: tuple(getattr(value, name, None) for name in names), frozen)


def _by_name(value: Any) -> object:
    return getattr(value, "__name__", None)


def _hint(*names: str, frozen: bool = False) -> Recipe:
    """A type hint. Some parts are evaluated on demand, and may then name nothing."""

    def part(hint: Any, name: str) -> object:
        try:
            return getattr(hint, name, None)
        except NameError as error:
            return str(error)

    return Recipe(lambda hint: (repr(hint), *(part(hint, name) for name in names)), frozen)


_TYPING = _hint("__origin__", "__args__", frozen=True)
_BY_REPR = Recipe(repr, frozen=True)
_BY_TYPE = Recipe(lambda _: None, frozen=True)
_WRAPT = _attributes("__wrapped__", "_self_wrapper", "_self_instance", "_self_enabled")
_FIELD_OPTIONS = "init", "repr", "hash", "compare", "metadata", "kw_only", "_field_type"

_RECIPES = {
    "builtins.bytearray": Recipe(hash_buffer),
    "builtins.memoryview": Recipe(lambda view: (view.format, view.shape, view.tobytes())),
    "builtins.range": _BY_REPR,
    "builtins.slice": _attributes("start", "stop", "step"),
    "builtins.method": _attributes("__func__", "__self__"),
    "builtins.staticmethod": _attributes("__func__"),
    "builtins.classmethod": _attributes("__func__"),
    "builtins.property": _attributes("fget", "fset", "fdel"),
    "builtins.member_descriptor": Recipe(_by_name, frozen=True),
    "builtins.getset_descriptor": Recipe(_by_name, frozen=True),
    "builtins.method_descriptor": _attributes("__objclass__", "__name__"),
    "builtins.wrapper_descriptor": _attributes("__objclass__", "__name__"),
    "builtins.method-wrapper": _attributes("__self__", "__name__"),
    "builtins.NotImplementedType": _BY_TYPE,
    "builtins.mappingproxy": Recipe(dict),
    "builtins.dict_keys": Recipe(list),
    "builtins.dict_values": Recipe(list),
    "builtins.dict_items": Recipe(list),
    "types.GenericAlias": _TYPING,
    "types.UnionType": _TYPING,
    "typing.TypeAliasType": _hint("__value__", "__type_params__"),
    "typing.TypeVar": _hint("__bound__", "__constraints__", "__default__"),
    "annotationlib.ForwardRef": _attributes("__forward_arg__"),
    "collections._tuplegetter": Recipe(lambda getter: getter.__reduce__()[1][0], frozen=True),
    "_collections._tuplegetter": Recipe(lambda getter: getter.__reduce__()[1][0], frozen=True),
    "functools._lru_cache_wrapper": _attributes("__wrapped__"),
    "functools.cached_property": _attributes("func"),
    "functools.singledispatchmethod": _attributes("dispatcher"),
    "dataclasses.Field": _attributes("name", "default", "default_factory", *_FIELD_OPTIONS),
    "dataclasses._DataclassParams": _BY_REPR,
    "_contextvars.ContextVar": Recipe(_context_variable),
    "_thread._local": Recipe(vars),
    "weakref.ReferenceType": Recipe(lambda reference: reference()),
    "weakref.WeakKeyDictionary": Recipe(dict),
    "weakref.WeakValueDictionary": Recipe(dict),
    "itertools.count": Recipe(repr),  # Python 3.14 cannot pickle it.
    "logging.Logger": _BY_TYPE,
    "_io._IOBase": Recipe(_stream),
    "re.Pattern": _attributes("pattern", "flags"),
    "_struct.Struct": _attributes("format"),
    "decimal.Decimal": _BY_REPR,
    "pydantic.Decorator": _attributes("cls_var_name", "func", "info"),
    "wrapt._FunctionWrapperBase": _WRAPT,
    "_wrappers._FunctionWrapperBase": _WRAPT,
    "numpy.dtype": _BY_REPR,
    "numpy.generic": Recipe(_elements, frozen=True),
    "numpy.memmap": Recipe(_elements),
    "numpy.ndarray": Recipe(lambda array: (_elements(array), getattr(array, "__dict__", None))),
    "numpy.vectorize": _attributes("pyfunc", "otypes", "excluded", "signature"),
    # Without the flags that these set on first use.
    "scipy._cs_matrix": _attributes("shape", "data", "indices", "indptr", frozen=False),
    "scipy._coo_base": _attributes("shape", "data", "coords", frozen=False),
    "jaxlib.ArrayImpl": Recipe(lambda array: (_elements(array), array.weak_type), frozen=True),
    "jaxlib.PjitFunction": _attributes("_fun", "_jit_info"),
    "jax.PjitInfo": Recipe(_jit_options, frozen=True),
    "jaxlib.Device": _BY_REPR,
    "jax.PRNGKeyArray": Recipe(lambda key: (str(key.dtype), key._base_array), frozen=True),
    "jax.Tracer": _refuse("it is being traced, so put `checkpoint` outside the transformation"),
    "flax.FlaxId": _BY_TYPE,
    "flax._Sentinel": _BY_TYPE,
    "flax.TraceState": _BY_TYPE,
    "torch.Tensor": Recipe(_torch_tensor),
    "torch.dtype": _BY_REPR,
    "torch.device": _BY_REPR,
    "torch.Generator": Recipe(lambda generator: generator.get_state()),
    "tensorflow.EagerTensor": Recipe(lambda tensor: _elements(tensor.numpy()), frozen=True),
    "tensorflow.Variable": Recipe(lambda v: (_elements(v.numpy()), v.trainable)),
    "tensorflow.DType": _BY_REPR,
    "tensorflow.Function": _attributes("python_function", "input_signature", "_jit_compile"),
    "tensorflow._DictWrapper": Recipe(dict),
    "tensorflow._TupleWrapper": Recipe(tuple),
    "tensorflow.ListWrapper": Recipe(list),
    "keras.KerasSaveable": Recipe(_keras_layer, whole=True),
    "keras.Tracker": _BY_TYPE,
    "keras.Variable": Recipe(lambda v: (_elements(v.numpy()), v.trainable)),
    "pandas.DataFrame": Recipe(_pandas_frame),
    "pandas.Index": Recipe(_pandas_index),
    "pandas.Series": Recipe(
        lambda s: (s.name, _pandas_index(s.index), _pandas_values(s), dict(s.attrs))
    ),
    "polars.DataFrame": Recipe(lambda frame: [_polars_series(s) for s in frame.get_columns()]),
    "polars.Series": Recipe(_polars_series),
    "polars.LazyFrame": _refuse("it is a plan whose data has not been read; collect it first"),
}
