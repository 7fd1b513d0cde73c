"""The nodes that stand for control flow in an FX graph until `lowering` replaces them.

A staged region is traced in line, between markers, and refers to outer nodes directly:

    branch(test)  ...  otherwise()  ...  end()  merged(end, if_true, if_false) ...
    loop()  carried(loop, first, next) ...  ...  end(test)  final(end, carried) ...

So nothing is traced twice, and passes see the whole program as one list of nodes.
"""

from typing import Any, NoReturn

from torch import fx

# Keys of a node's `meta`.
STACK = "stagelift_stack"  # the user's lines
HOLDS = "stagelift_holds"  # positions of arguments that it copies, where eager code has aliases
NUMBER = "stagelift_number"  # a Python number in eager code
UNSHARED = "stagelift_unshared"  # a new tensor where its argument is a number, else an alias
OWN_COPY = "stagelift_copy"  # a copy that is needless unless either side is written to
NO_BACKWARD = "stagelift_no_backward"  # why no gradient may pass through it
KEPT = "stagelift_kept"  # export will look it up by name
DEEP_COPY = "stagelift_deep_copy"  # the memo of the `copy.deepcopy` that made it
KEYS = KEPT, NO_BACKWARD, STACK, HOLDS, NUMBER, UNSHARED, OWN_COPY, DEEP_COPY


def _marker(name: str) -> Any:
    def marker(*_: object) -> NoReturn:
        raise AssertionError("the graph was not lowered")

    marker.__name__ = marker.__qualname__ = name
    return marker


branch, otherwise, loop, end = map(_marker, ("branch", "otherwise", "loop", "end"))
merged, carried, final = map(_marker, ("merged", "carried", "final"))
JOINS = merged, carried, final


def following(node: fx.Node) -> list[fx.Node]:
    """The joins that belong to a `loop` or `end` marker."""
    found = []
    while (node := node.next).target in JOINS:
        found.append(node)
    return found


def between(first: fx.Node, last: fx.Node) -> list[fx.Node]:
    found = []
    while (first := first.next) is not last:
        found.append(first)
    return found


def after(node: fx.Node) -> fx.Node:
    """The first node before which code that reads `node` can go."""
    node = node.next
    while node.target in JOINS or node.op == "placeholder":
        node = node.next
    return node
