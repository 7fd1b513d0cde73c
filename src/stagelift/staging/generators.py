"""Generators whose items depend on traced values.

A graph cannot suspend a frame. So a generator that has not started, and that one loop is going to
draw from, is run by the interpreter instead, and each `yield` makes a trip of that loop.
"""

import ast
import inspect
from collections.abc import Callable, Generator, Iterator
from functools import partial
from types import FunctionType, GeneratorType
from typing import Any

from stagelift.runtime import host, numbers, regions, sequences
from stagelift.runtime.session import current, here, local
from stagelift.staging import calls, interpreter, iterables, prelude, protocols
from stagelift.staging.expressions import Rewriter
from stagelift.staging.plan import Plan, Site
from stagelift.staging.trees import LOAD, VALUE, at, changed

Emit = Callable[[Any], Any]  # takes an item, and gives a true value to stop


class Visitor:
    """Items that `visit(emit)` gives one by one. It says whether `emit` stopped it."""

    def __init__(self, visit: Callable[[Emit], Any], generator: Any = None) -> None:
        self.visit, self.generator = visit, generator

    def __iter__(self) -> Iterator[Any]:
        return self.generator or protocols.iterate(iterables.collect(self))


def is_generator(items: Any) -> bool:
    return type(items) is Visitor and items.generator is not None


def visited(items: Any) -> Any:
    """A `Visitor` in place of a generator that needs one. Nothing else may draw from it later."""
    if type(items) is not GeneratorType or local.session is None:
        return items
    run = local.session.generator_bodies.get(items)
    if run is None or inspect.getgeneratorstate(items) != inspect.GEN_CREATED:
        return items
    return Visitor(partial(_visit, run, items), items)


def exhausted(items: Any) -> Any:
    """`visited`, for a loop that goes on to the end, and so may take other iterators apart."""
    if protocols.in_python(items, "__iter__"):
        items = protocols.iterable(items)
    if type(items) is protocols.Stepped and host.holds_staged(items, calls.NEARBY):
        items = calls.converted(prelude.until_stopped)(items.iterator)
    if type(items) is enumerate:
        inner, start = host.inside(items)
        if type(inner := visited(inner)) is Visitor:
            items = calls.converted(prelude.enumerate_)(inner, start)
    return visited(items)


def _visit(run: Callable[[Any, Emit], Any], generator: Generator[Any], emit: Emit) -> Any:
    sequences.check_advance(generator)
    # The generator itself stays at its start, and so nothing may draw from it meanwhile.
    current().on_host[id(generator)] = generator, here()
    stopped = run(generator, emit)
    generator.close()
    if stopped is False:
        current().on_host.pop(id(generator), None)
    return stopped


def _is_worth_visiting(generator: Any) -> bool:
    known = current().generator_bodies
    sources = (v for v in host.inside(generator) if type(v) in (GeneratorType, Visitor))
    return any(type(v) is Visitor or v in known for v in sources) or host.holds_staged(
        generator, calls.NEARBY
    )


def start(plan: Plan, native: FunctionType, original: Any, /, *given: Any, **named: Any) -> Any:
    """Call a generator function, and keep the way to run its body in the interpreter."""
    generator, session = native(*given, **named), local.session
    if session and session.sees_tensors and (plan.is_endless or _is_worth_visiting(generator)):

        def run(_: Any, emit: Emit) -> Any:
            stopped = regions.variable("the end of a generator", False)

            def on_yield(item: Any) -> Any:
                regions.write(stopped, numbers.from_test(protocols.truth(emit(item))))
                return stopped.get()

            session.on_yield = on_yield
            code = calls.code_for(original, interpreted=True)
            calls.with_code(native, code, native.__closure__)(*given, **named)
            return stopped.get()

        session.generator_bodies[generator] = run
    return generator


def expression(generator: Any, site: Site, holder: Any) -> Any:
    """Keep the way to run a generator expression as the comprehension that it is."""
    session, node = local.session, site.node
    if session and session.sees_tensors and _is_worth_visiting(generator):

        def build(rewriter: Rewriter) -> list[ast.stmt]:
            first = changed(node.generators[0], iter=ast.Name(VALUE, LOAD, **at(node)))
            rest = changed(node, generators=[first, *node.generators[1:]])
            return [ast.Return(rewriter.visitor(rest), **at(node))]

        def run(generator: Any, emit: Emit) -> Any:
            source = inspect.getgeneratorlocals(generator)[".0"]  # evaluated when it was made
            if session.journal is not None:
                session.journal.adopt(source)
            frame = interpreter.Interpreter(site.plan, holder)
            return frame.leaf((node, "visitor"), build, visited(source)).visit(emit)

        session.generator_bodies[generator] = run
    return generator
