"""The names of Dynamo's that are not public. Apart from `private`, since they are slow to load."""

import collections
import functools
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from stagelift.backends.torch import private

try:
    from torch._dynamo import exc, source, variables
    from torch._dynamo.comptime import comptime as comptime
    from torch._dynamo.guards import install_guard
    from torch._dynamo.variables.builder import wrap_fx_proxy
    from torch._dynamo.variables.tensor import SymNodeVariable
    from torch._functorch import config as functorch_config
except ImportError as error:
    raise private.unsupported(error) from error

_build: Any = variables.VariableTracker.build
_kept = itertools.count()


class Dynamo:
    """The frame that Dynamo is reading, and its variables."""

    def __init__(self, context: Any) -> None:
        self.tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self.fake_mode, self.effects = self.tx.fake_mode, self.tx.output.side_effects

    def local(self, name: str) -> Any:
        return self.tx.symbolic_locals[name]

    def set_local(self, name: str, variable: Any) -> None:
        self.tx.symbolic_locals[name] = variable

    def constant(self, variable: Any) -> Any:
        return variable.guard_as_python_constant()

    def items(self, variable: Any) -> list[Any]:
        return list(variable.unpack_var_sequence(self.tx))

    def entries(self, variable: Any) -> dict[Any, Any]:
        keys = self.items(variable)
        get = functools.partial(variable.call_method, self.tx, "__getitem__")
        return {self.constant(key): get([key], {}) for key in keys}

    def open(self, variable: Any) -> tuple[str, Any]:
        """The kind of a variable, and what there is to know of that kind."""
        variable = variable.realize()
        kind = variable.python_type()
        if isinstance(variable, SymNodeVariable):
            if type(variable.sym_num) is torch.SymInt:
                return "traced", variable.sym_num
            return "constant", variable.evaluate_expr(self.tx.output)
        if variable.is_tensor():
            return "traced", variable.as_proxy().node.meta["example_value"]
        if isinstance(variable, variables.ConstantVariable):
            return "constant", variable.as_python_constant()
        if variable.source and not self._is_changed(variable) and kind is not tuple:
            if not source.is_constant_source(variable.source):
                return "existing", (
                    self.tx.output.resolve_source_value(variable.source),
                    variable.source,
                )
        if kind in (tuple, list, torch.Size):
            return "container", (kind, self.items(variable))
        if issubclass(kind, tuple) and hasattr(kind, "_make"):
            return "container", (kind._make, self.items(variable))
        if kind in (dict, collections.OrderedDict):
            entries = self.entries(variable)
            return "container", (lambda new: kind(zip(entries, new, strict=True)), entries.values())
        if variable.is_python_constant() and not self._is_changed(variable):
            return "constant", variable.as_python_constant()
        return "unknown", kind.__name__

    def _is_changed(self, variable: Any) -> bool:
        return variable.mutation_type is not None and bool(self.effects.is_modified(variable))

    def has_changed(self, place: Any) -> bool:
        """Whether Dynamo holds a write to an object that it has not yet made."""
        root = self.tx.output.root_tx
        if place.value is root.f_globals and root.symbolic_globals.keys() & place.attributes.keys():
            return True
        holders = [place.value]
        if place.is_namespace and type(place.value) is dict:
            holders.append(sys.modules.get(str(place.value.get("__name__"))))
        found = (self.effects.id_to_variable.get(id(holder)) for holder in holders)
        return any(v is not None and not v.is_tensor() and self._is_changed(v) for v in found)

    def fake(self, variable: Any) -> Any:
        """A fake that tracing may write to without Dynamo's own seeing it."""
        fake = variable.as_proxy().node.meta["example_value"]
        if not isinstance(fake, torch.Tensor):
            return fake
        with self.fake_mode:
            alias = fake.detach()
            return alias.requires_grad_(fake.requires_grad) if fake.is_leaf else _derived(fake)

    def keep(self, value: Any) -> Any:
        """A source for an object that no argument leads to."""
        name = self.tx.output.install_global(f"__stagelift_{next(_kept)}", [value])
        return source.GetItemSource(source.GlobalSource(name), 0)

    def step(self, base: Any, holder: Any, place: Any) -> Any:
        if place.is_attribute:
            return source.AttrSource(base, place.key)
        kind = source.DictGetItemSource if isinstance(holder, dict) else source.GetItemSource
        return kind(base, place.key)

    def guard(self, origin: Any, check: Callable[[Any], bool], text: str) -> None:
        def LIKE_TRACED(builder: Any, guard: Any) -> None:
            said = [f"stagelift: {guard.name} {text}"]
            builder.get_guard_manager(guard).add_lambda_guard(check, said, guard.user_stack)

        install_guard(origin.make_guard(LIKE_TRACED))

    def literal(self, value: Any) -> Any:
        return _build(self.tx, value)

    def existing(self, value: Any, origin: Any) -> Any:
        return _build(self.tx, value, origin).realize()

    def sequence(self, kind: type, items: list[Any]) -> Any:
        listed = variables.ListVariable(items, mutation_type=variables.base.ValueMutationNew())
        return listed if kind is list else variables.BaseListVariable.cls_for(kind)(items)

    def call(self, function: Any, *arguments: Any) -> Any:
        return self.existing(function, self.keep(function)).call_function(self.tx, [*arguments], {})

    def call_graph(self, graph: Any, inputs: list[Any]) -> list[Any]:
        def staged(*tensors: Any) -> Any:
            return tuple(graph.forward(*tensors))

        if any(graph.children()):
            # In a backward pass, Inductor would let a branch or loop overwrite those of its
            # operands that have the same position as a tensor that the whole graph may overwrite.
            undonated: Any = functorch_config.patch(donated_buffer=False)
            self.tx.output.compiler_fn = undonated(self.tx.output.compiler_fn)
        proxies = tuple(variable.as_proxy() for variable in inputs)
        proxy = self.tx.output.create_proxy("call_function", staged, proxies, {})
        with self.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            return self.items(wrap_fx_proxy(self.tx, proxy))

    def give_up(self, error: Exception) -> NoReturn:
        said = f"{type(error).__name__}: {error}"
        exc.unimplemented(gb_type="Converted call", context="", explanation=said, hints=[])


def _derived(fake: Any) -> Any:
    with torch.enable_grad():
        return fake.detach().requires_grad_().clone()


def cell_setter(cell: types.CellType) -> Callable[[Any], None]:
    """A function that assigns to a cell as `nonlocal` does, which is the way Dynamo follows."""
    held = None

    def assign(value: Any) -> None:
        nonlocal held
        held = value

    return types.FunctionType(assign.__code__, globals(), None, None, (cell,))
