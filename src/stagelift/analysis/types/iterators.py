"""The builtins that make, reshape or consume collections."""

import ast

from stagelift.analysis.types import calls, operators, sequences
from stagelift.analysis.types.context import Arguments, Context
from stagelift.analysis.types.heap import boxes, held
from stagelift.analysis.types.lattice import BOOL, INT, NEVER, NONE, Plain, Type, of, union

_COLLECTIONS = {"list": "list", "sorted": "list", "tuple": "tuple", "deque": "deque"}
_COLLECTIONS |= {"set": "set", "frozenset": "set"}
_SAME_ITEMS = frozenset({"iter", "reversed", "chain", "islice", "cycle"})


def call(context: Context, name: str, arguments: Arguments) -> Type | None:
    """None if `name` is not one of these builtins."""
    frame, given = context.frame, arguments.all()
    first = arguments.get(0) or NEVER
    if name in ("range", "count"):
        cause = context.staged(held(frame, *given))
        item = (
            INT
            if name == "range"
            else operators.binary(context, ast.Add(), union(given) | INT, INT)
        )
        return context.collection("range", item.under(cause), cause)
    if name in ("dict", "OrderedDict", "defaultdict"):
        return dictionary(context, name, arguments)
    if name in _COLLECTIONS:
        walk = sequences.iterate(context, first)
        order = (
            _order(context, walk.item, arguments)
            if name in ("sorted", "set", "frozenset")
            else NEVER
        )
        size = walk.size | (order if name != "sorted" else NEVER)
        return context.collection(_COLLECTIONS[name], walk.item.under(order), context.staged(size))
    if name in ("any", "all"):
        walk = sequences.iterate(context, first)
        return BOOL.under(context.staged(walk.size | operators.truth(context, walk.item)))
    if name == "sum":
        return total(context, ast.Add(), arguments)
    if name in ("min", "max"):
        many = len(arguments.positional) > 1 or arguments.more
        options = union([*arguments.positional, arguments.more or NEVER])
        walk = sequences.Walk(options) if many else sequences.iterate(context, first)
        context.may_fail(NEVER if "default" in arguments.keywords else walk.size)
        best = walk.item | arguments.keywords.get("default", NEVER)
        return (
            best
            if best.is_tensor
            else best.under(_order(context, walk.item, arguments) | walk.size)
        )
    if name == "next":
        walk = sequences.iterate(context, first)
        context.may_fail(NEVER if arguments.get(1) else walk.size)
        return (walk.item | (arguments.get(1) or NEVER)).under(context.staged(walk.size))
    if name == "reduce" and len(arguments.positional) > 1:
        walk = sequences.iterate(context, arguments.positional[1])
        result, previous = arguments.get(2) or walk.item, NEVER
        while result is not previous:
            previous = result
            result |= calls.call(context, first, Arguments([result, walk.item]))
        return result.under(context.staged(walk.size))
    return _lazy(context, name, arguments)


def _lazy(context: Context, name: str, arguments: Arguments) -> Type | None:
    sources = arguments.positional + ([arguments.more] if arguments.more else [])
    if name in ("map", "filter"):
        sources = sources[1:]
    elif name in ("enumerate", "islice"):
        sources = sources[:1]
    elif name not in (*_SAME_ITEMS, "zip", "product") or (name == "iter" and len(sources) > 1):
        return None
    walks = [sequences.iterate(context, source) for source in sources]
    items, size = [walk.item for walk in walks], union(walk.size for walk in walks)
    extra = context.staged(held(context.frame, *arguments.all()[1:]))
    if name == "enumerate":
        item = context.tuple([INT.under(extra), *items])
    elif name in ("zip", "product"):
        varying = arguments.more or "repeat" in arguments.keywords
        item = context.collection("tuple", union(items)) if varying else context.tuple(items)
    elif name == "map":
        given = Arguments(items[:-1], more=items[-1]) if arguments.more else Arguments(items)
        item = calls.call(context, arguments.positional[0], given)
    else:
        item = union(items)
    if name == "filter":
        test = arguments.positional[0]
        kept = item if test == NONE else calls.call(context, test, Arguments(items))
        size |= operators.truth(context, kept)
    size = context.staged(size | (extra if name == "islice" else NEVER))
    result = context.collection("iterator", item.under(size) if name == "filter" else item, size)
    boxes(result)[0].driver.add(union(walk.driver for walk in walks))
    return result


def total(context: Context, operator: ast.operator, arguments: Arguments) -> Type:
    walk = sequences.iterate(context, arguments.get(0) or NEVER)
    result, previous = arguments.get(1, "start") or INT, NEVER
    while result is not previous:
        previous = result
        result |= operators.binary(context, operator, result, walk.item)
    return result.under(context.staged(walk.size))


def _order(context: Context, items: Type, arguments: Arguments) -> Type:
    """The cause of how items compare."""
    key = arguments.keywords.get("key")
    ranked = calls.call(context, key, Arguments([items])) if key and key != NONE else items
    return context.staged(held(context.frame, ranked, arguments.keywords.get("reverse", NEVER)))


def dictionary(context: Context, name: str, arguments: Arguments) -> Type:
    box, sources = context.new("dict"), arguments.positional
    if name == "defaultdict" and sources:
        context.fill(box, None, calls.call(context, sources[0], Arguments()))
        sources = sources[1:]
    for source in sources:
        sequences.copy_entries(context, source, box)
    for keyword, value in arguments.keywords.items():
        sequences.add_entry(context, box, of(Plain("str", keyword)), value)
    if arguments.more_keywords:
        sequences.add_entry(context, box, of(Plain("str")), arguments.more_keywords)
    return of(box)
