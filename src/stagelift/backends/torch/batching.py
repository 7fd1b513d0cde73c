"""Converted functions under `torch.vmap`, and under tracers other than export's.

The function is traced for one example, and its graph is then run on the batch. Each branch and
each trip of a loop runs on just the examples that take it, so that no other can fail or loop there.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from stagelift.backends.torch import private
from stagelift.backends.torch.capture import Lifting, capture
from stagelift.backends.torch.reach import Reach, attributes_of, items_of
from stagelift.runtime.backend import Tensor, Tensors
from stagelift.runtime.journal import IMMUTABLE, attributes

OnLanes = Callable[[Tensors, list[bool]], Tensors]  # the flags say which have a leading lane axis


def enter(run: Callable[..., Any], function: Any, arguments: Any, options: Any) -> Any:
    reach, mode, results = Reach(), private.fake_mode() or private.new_fake_mode(), list[Any]()
    reach.add((function, arguments, options))
    examples = [p.value for p in reach.places.values() if isinstance(p.value, torch.Tensor)]

    def fake_of(tensor: Tensor) -> Tensor:
        with mode, torch.enable_grad():
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            return fake.requires_grad_().clone() if private.needs_grad(tensor) else fake

    def call(lifting: Lifting) -> Tensors:
        lifting.state.is_batched = is_batched
        with reach.watching():
            results.append(run(function, arguments, options))
        found: dict[int, Tensor] = {}
        _replace_all(
            reach, results, lambda t: found.setdefault(id(t), t) if lifting.is_inside(t) else t
        )
        return list(found.values())

    outer = private.proxy_mode()
    is_batched = outer is not None and private.is_vmapping()
    traced = capture(call, fake_of, mode, examples)
    outputs = (traced.graph if outer else _Batched(traced.graph).run)(*traced.inputs)
    real = dict(zip(map(id, traced.outputs), outputs, strict=True))
    _replace_all(reach, results, lambda tensor: real.get(id(tensor), tensor))
    return results[0]


def _replace_all(reach: Reach, results: list[Any], replace: Callable[[Tensor], Tensor]) -> None:
    """Apply `replace` to the tensors in the result, and in the objects that the call reached."""
    seen: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return replace(value)
        if type(value) in IMMUTABLE or id(value) in seen:
            return seen.get(id(value), value)
        if isinstance(value, tuple):
            new = list(map(visit, value))
            same = all(a is b for a, b in zip(new, value, strict=True))
            return value if same else getattr(value, "_make", type(value))(new)
        seen[id(value)] = value
        place = reach.places.get(id(value))
        names, items = reach.now(place) if place else (attributes_of(value), items_of(value))
        for name, old in list((names or {}).items()):
            if (new := visit(old)) is not old:
                namespace = value if type(value) is dict else attributes(value)
                if type(namespace) is dict:
                    namespace[name] = new
                else:
                    setattr(value, name, new)
        for key, old in (items or {}).items():
            if (new := visit(old)) is not old:
                value[key] = new
        return value

    for value in (results, *(place.value for place in list(reach.places.values()))):
        if not isinstance(value, torch.Tensor):
            visit(value)


class _Batched(fx.Interpreter):
    def call_function(self, target: Any, arguments: Any, options: Any) -> Any:
        if target is private.cond_op:
            test, then, otherwise, operands = arguments
            return _on_lanes(functools.partial(_branch, then, otherwise), [test, *operands])
        if target is private.while_loop_op:
            test, body, state, operands = arguments
            return _on_lanes(functools.partial(_loop, test, body, len(state)), [*state, *operands])
        if target is private.assert_async or getattr(target, "namespace", "") == "stagelift":
            flat, rebuild = private.flatten(arguments)
            return _on_lanes(functools.partial(_each, target, rebuild), flat)
        return target(*arguments, **options)


def _run(graph: Any, values: Tensors, laned: list[bool], lanes: int) -> Tensors:
    """Run a graph on all lanes at once. Every result has a lane axis."""
    axes = (0, *(0 if flag else None for flag in laned))
    run = torch.vmap(lambda _, *given: _Batched(graph).run(*given), axes, randomness="different")
    return run(torch.empty(lanes), *values)  # type: ignore[no-any-return]


def _some(values: Tensors, laned: list[bool], chosen: Tensor) -> Tensors:
    return [value[chosen] if flag else value for value, flag in zip(values, laned, strict=True)]


def _lanes(values: Tensors, laned: list[bool]) -> int:
    return next((len(value) for value, flag in zip(values, laned, strict=True) if flag), 1)


def _branch(then: Any, otherwise: Any, values: Tensors, laned: list[bool]) -> Tensors:
    test, *operands = values
    test = test.expand(_lanes(values, laned))
    picks = [chosen.nonzero().squeeze(1) for chosen in (test, ~test)]
    parts = [
        _run(graph, _some(operands, laned[1:], chosen), laned[1:], len(chosen))
        for graph, chosen in zip((then, otherwise), picks, strict=True)
        if len(chosen)
    ]
    order = torch.cat(picks).argsort()
    return [torch.cat(column)[order] for column in zip(*parts, strict=True)]


def _loop(test: Any, body: Any, count: int, values: Tensors, laned: list[bool]) -> Tensors:
    lanes = _lanes(values, laned)
    pairs = zip(values[:count], laned, strict=False)
    state = [value if flag else value.expand(lanes, *value.shape) for value, flag in pairs]
    rest, flags = values[count:], [True] * count + laned[count:]
    running, finished = torch.arange(lanes, device=state[0].device), []
    while True:
        go: Any = _run(test, [*state, *rest], flags, len(running))
        if not go.all():
            finished.append([value[~go] for value in (running, *state)])
            if not go.any():
                break
            running, state = running[go], [value[go] for value in state]
            rest = _some(rest, laned[count:], go)
        state = list(_run(body, [*state, *rest], flags, len(running)))
    places, *results = map(torch.cat, zip(*finished, strict=True))
    return [result[places.argsort()] for result in results]


def _each(function: Any, rebuild: Any, values: Tensors, laned: list[bool]) -> Tensors:
    """An effect happens once for each lane."""
    rows = [
        function(*rebuild(_some(values, laned, lane))) or []
        for lane in range(_lanes(values, laned))
    ]
    return list(map(torch.stack, zip(*rows, strict=True)))


def _on_lanes(function: OnLanes, values: Tensors) -> Tensors:
    """Call `function` on plain tensors, with the lanes of every `vmap` as their first axis."""
    return [result[0] for result in _Lanes.call(function, values, [False] * len(values))]


class _Lanes(torch.autograd.Function):
    """Only a way under the transforms: the plain case never goes through `apply`."""

    @staticmethod
    def call(function: OnLanes, values: Tensors, laned: list[bool]) -> Tensors:
        if not private.is_vmapping():
            return function(values, laned)
        return list(_Lanes.apply(function, tuple(laned), *values))  # type: ignore[no-untyped-call]

    @staticmethod
    def forward(function: OnLanes, laned: Any, *values: Any) -> Any:
        return tuple(_Lanes.call(function, list(values), list(laned)))

    @staticmethod
    def vmap(info: Any, axes: Any, function: OnLanes, laned: Any, *values: Any) -> Any:
        size, axes = info.batch_size, axes[2:]
        pairs = zip(values, axes, strict=True)
        values = tuple(value if axis is None else value.movedim(axis, 0) for value, axis in pairs)
        lanes = next((v.shape[a is not None] for v, a, f in zip(values, axes, laned) if f), 1)  # noqa: B905

        def merged(value: Any, axis: Any, has_lanes: bool) -> Any:
            if axis is None and not has_lanes:
                return value
            value = (
                value.unsqueeze(0) if axis is None else value if has_lanes else value.unsqueeze(1)
            )
            return value.expand(size, lanes, *value.shape[2:]).flatten(0, 1)

        flags = [flag or axis is not None for flag, axis in zip(laned, axes, strict=True)]
        results = _Lanes.call(function, list(map(merged, values, axes, laned)), flags)
        results = [
            r.expand(size * lanes, *r.shape[1:]).unflatten(0, (size, lanes)) for r in results
        ]
        return tuple(results), (0,) * len(results)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function, ctx.laned, *values = inputs
        ctx.others = [None if isinstance(value, torch.Tensor) else value for value in values]
        ctx.save_for_backward(*(v if isinstance(v, torch.Tensor) else None for v in values))
        ctx.mark_non_differentiable(*(r for r in output if not r.is_floating_point()))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        """For `grad` inside `vmap`: the region runs again on lanes, and is differentiated."""
        values = [o if v is None else v for v, o in zip(ctx.saved_tensors, ctx.others, strict=True)]
        wanted = [i for i, need in enumerate(ctx.needs_input_grad[2:]) if need]

        def pull(given: Tensors, laned: list[bool]) -> Tensors:
            primals, flags, lanes = given[: len(values)], laned[: len(values)], _lanes(given, laned)

            def floats(*inputs: Tensor) -> Tensors:
                chosen = dict(zip(wanted, inputs, strict=True))
                mixed = [chosen.get(i, value) for i, value in enumerate(primals)]
                results = ctx.function(mixed, [f or i in chosen for i, f in enumerate(flags)])
                return [result for result in results if result.is_floating_point()]

            inputs = [
                p if flags[i] else p.expand(lanes, *p.shape) for i in wanted for p in [primals[i]]
            ]
            results, back = torch.func.vjp(floats, *inputs)[:2]
            seeds = [seed for seed in given[len(values) :] if seed.is_floating_point()]
            return list(back([s.expand_as(r) for s, r in zip(seeds, results, strict=True)]))

        found = _Lanes.call(pull, [*values, *cotangents], [*ctx.laned, *[True] * len(cotangents)])
        gradients = {i: g if ctx.laned[i] else g.sum(0) for i, g in zip(wanted, found, strict=True)}
        return None, None, *map(gradients.get, range(len(values)))
