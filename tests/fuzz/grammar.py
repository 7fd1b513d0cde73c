"""The grammar of generated programs. Every form in it is one that must be staged.

`<name>` stands for a production of that rule. `<body:i e>` is a block that can read the names
`i@` and `e@`, where `@` is the depth of nesting. `#` is a number that is used once.

A name keeps one sort of value, so that what a program prints has one right text:
    tensor  a float tensor           whole  a Python int       flag    a Python bool
    index   an int tensor or int     real   a Python float     number  any of these but a flag
Floats are multiples of a half, which arithmetic in any width and order gives exactly.
"""

import re
import textwrap

PARAMETERS = "xp, state, x, y, n, xs"
HEADER = """\
import collections
import contextlib
import itertools
import math

import stagelift
from tests.fuzz.support import Box, Failure, Forgiving, Loud, Scope
from tests.fuzz.support import above, checked, countdown, descent, halved, heaviness, tally
"""

# A variable that a program mentions starts with one of these values.
INITIAL = {
    "steps": ["0"],
    "t": ["x", "x + y"],
    "u": ["y", "xs[0]"],
    "k": ["0", "1", "-2"],
    "m": ["0", "3"],
    "j": ["0", "n"],
    "rate": ["0.0", "0.5"],
    "total": ["0", "0.0", "1"],
    "done": ["False", "True"],
    "best": ["None"],
    "least": ["math.inf"],
    "mode": ["'a'"],
    "pair": ["(x, 0)"],
    "row": ["xp.stack([x, y, x])"],
    "cells": ["[1, 0, 2]"],
    "alias": ["cells"],
    "slots": ["[x, y]"],
    "out": ["[]", "[y]", "[x, y]"],
    "recent": ["collections.deque(maxlen=2)", "collections.deque([x], 3)"],
    "table": ["{'weight': y, 'size': 1}"],
    "box": ["Box(x, 0)"],
    "other": ["Box(y, 2)"],
    "pick": ["box"],
    "boxes": ["[box, other]"],
    "found": ["None"],
    "counts": ["{'a': 0, 'b': 1, 'c': 0}"],
}
# These have no first value, and so reading one may raise.
UNBOUND = {"late": "tensor", "later": "whole"}
# How the result shows each variable.
SUMMARIES = {
    **{name: ("tensor", name) for name in ("t", "late")},
    **{name: ("whole", name) for name in ("steps", "k", "later")},
    **{name: ("number", name) for name in ("total", "rate")},
    "u": ("tensor", "2 * u"),
    "m": ("whole", "3 * m"),
    "j": ("whole", "int(j)"),
    "done": ("whole", "5 * done"),
    "best": ("tensor", "(y if best is None else best)"),
    "least": ("number", "min(least, 9)"),
    "mode": ("whole", "(mode == 'b')"),
    "pair": ("tensor", "(pair[0] + 2 * pair[1])"),
    "row": ("tensor", "xp.sum(row)"),
    "cells": ("whole", "(cells[0] + 2 * cells[1] - cells[2])"),
    "alias": ("whole", "(alias[0] - alias[1] + 3 * alias[2])"),
    "slots": ("tensor", "(slots[0] - 2 * slots[1])"),
    "out": ("number", "(sum(out) + len(out))"),
    "recent": ("number", "(sum(recent) - len(recent))"),
    "table": ("tensor", "(table['weight'] - table['size'])"),
    "box": ("tensor", "(box.weight + 2 * box.size)"),
    "other": ("tensor", "(other.weight - 3 * other.size)"),
    "found": ("tensor", "(found[0] + found[1] if found else y)"),
    "counts": ("whole", "(counts['a'] - counts['b'] + 2 * counts['c'])"),
    "pick": ("tensor", "(pick.weight - pick.size + box.size)"),
}
BOUND_BY_BLOCKS = {"i": "whole", "c": "whole", "e": "tensor", "q": "index"}
# Each program does without a random few of these, so that the others meet more often.
OPTIONAL = [*INITIAL, *UNBOUND, "state", "math", "helper", "closure", "checked", "print"]
OPTIONAL += ["assert", "for", "while", "match", "try", "with", "elif"]


def _rule(text):
    """Productions, set apart by ` | ` or a line's end. `3* ` before one makes it likelier."""
    return [_weighted(part) for part in re.split(r" \| |\n", text.strip())]


def _blocks(text):
    return [_weighted(part) for part in textwrap.dedent(text).strip().split("\n\n")]


def _weighted(production):
    weight, text = re.fullmatch(r"(?:(\d+)\* )?(.*)", production.strip(), re.S).groups()
    return text, int(weight or 1)


ATOMS = {
    "tensor": _rule("""
        3* x | 2* y | 6* t | 4* u | xs[1] | row[2] | 2* pair[0] | slots[0] | slots[-1]
        2* table['weight'] | 2* box.weight | other.weight | pick.weight"""),
    "whole": _rule("""
        0 | 2* 1 | 2 | 3 | (-1) | 8* k | 4* m | int(n) | 2* pair[1] | cells[0] | alias[1]
        table['size'] | box.size | pick.size | 2* len(out) | state.count"""),
    "index": _rule("2* n | 3* j"),
    "real": _rule("0.5 | 1.0 | (-1.5) | 2.0 | 4* rate"),
    "flag": _rule("True | False | 6* done"),
    "number": _rule("5* <tensor> | 3* <whole> | <real> | 5* total"),
    "test": _rule("""
        4* <tensor> > <number> | 3* <tensor> <= <number> | <index> > <whole> | <index> == <whole>
        2* <whole> < <whole> | 3* done | 2* best is None | mode == 'a' | out | <whole>"""),
}

COMPOUNDS = {
    "tensor": _rule("""
        4* <tensor> + <number> | 3* <number> - <tensor> | 2* <tensor!> * <number!> | -<tensor>
        <tensor!> / 2 | abs(<tensor>) | xp.maximum(<tensor>, <tensor>) | xp.sum(<vector>)
        min(<tensor>, <tensor>) | 3* <tensor> if <test> else <tensor> | <tensor> or <tensor>
        <tensor> and <tensor> | xs[<whole> % 3] | slots[<whole> % 2] | slots[<whole>] | max(xs)
        sum(row) | 2* <tensor> if best is None else best | best or <tensor> | out[-1]
        out[0] if out else <tensor> | sum(out, <tensor>) | max(out, default=<tensor>)
        sum((<tensor:e> for e@ in <tensors> if <test:e>), <tensor>) | sorted(slots)[0]
        [<tensor:e> for e@ in xs][<whole> % 3] | max(<tensor>, <tensor>, key=abs)
        (t := <tensor>) | 6* closure(<tensor>, <whole>) | (lambda e@: <tensor:e>)(<tensor>)
        6* helper(xp, state, <tensor>, y, n, xs) | xp.sqrt(t * t) if t else t
        6* checked(<tensor>, <number>) | boxes[<whole> % 2].weight | out[<whole>] | box.positive
        found[0] if found is not None else <tensor> | halved(<tensor>, 2) | max(*slots, <tensor>)
        min((<tensor:e> for e@ in <tensors> if <test:e>), default=<tensor>)"""),
    "whole": _rule("""
        4* <whole> + <whole> | 2* <whole> - <whole> | <whole!> * <whole!> | -<whole> | <whole> // 2
        2* <whole> % 3 | <whole> // <whole> | <whole> % <whole> | <flag> + <flag> | <whole> & 3
        <whole> + <flag> | abs(<whole>) | min(<whole>, <whole>) | max(<whole>, <whole>, 0)
        3* <whole> if <test> else <whole> | <whole> or <whole> | <whole> and <whole> | int(<index>)
        int(<number>) | round(<real>) | divmod(<whole>, 2)[1] | pow(<whole> % 3, 2) | <whole> >> 1
        cells[<whole> % 3] | alias[<whole>] | (2, 0, 1)[<whole>] | {0: 3, 1: 1}[<whole>]
        {0: 3, 2: 1}.get(<whole>, 2) | sum(cells) | (k := <whole>) | box.grow(<number>)
        sum(<whole:i> for i@ in <wholes>) | sum(1 for e@ in <tensors> if <test:e>)
        len([i@ for i@ in range(3) if <test:i>]) | max(<whole:i> for i@ in <wholes>)
        math.floor(<real>) | {'a': 1, 'b': 2, 'c': 4}[mode] | 6* checked(<whole>, <number>)
        counts[mode] | sum(counts.values()) | sorted(cells)[1] | min(cells) | len(mode + 'x')
        sum(<whole:i c> for i@ in <wholes> for c@ in range(i@)) | max(boxes, key=heaviness).size
        sum([<whole:i> for i@ in <short> if <test:i>]) | len(range(<index>))"""),
    "index": _rule("""
        2* <index> + <whole> | <whole> - <index> | <index> % 3 | <index> // 2 | abs(<index>)
        <index> if <test> else <whole> | min(<index>, <whole>)"""),
    "real": _rule("""
        2* <real> + <real> | <real> - <whole> | <real!> * <whole!> | <whole> / 2 | abs(<real>)
        float(<whole>) | <real> if <test> else <real> | max(<real>, <real>) | <real> % 2
        <tensor>.item() | math.fabs(<real>)"""),
    "flag": _rule("""
        2* not <test> | 2* bool(<test>) | <whole> < <whole> | <whole> == <whole> | <real> >= <real>
        <flag> and <flag> | <flag> or <flag> | <flag> ^ <flag> | <flag> is True | <flag> is <flag>
        <flag> if <test> else <flag> | any(<test:e> for e@ in <tensors>) | best is not None
        all(<test:i> for i@ in <wholes>) | <whole> in (0, 2) | <index> not in [1, <whole>]
        <whole> in cells | <whole> in range(1, 4) | isinstance(<whole>, int) | mode in ('a', 'c')
        (<whole>, <whole>) < (<whole>, 1) | pick is box | found is None | cells == [1, 0, 2]
        2* isinstance(<number>, int) | isinstance(total, float)"""),
    "number": _rule("""
        4* <tensor> | 2* <whole> | <real> | 2* <number> + <number> | <number> - <number>
        <number> if <test> else <number> | max(<number>, <number>) | <number> or <number>
        sum(<number:e> for e@ in <tensors>) | sum(out) | min(least, <number>)
        sum(<stream>) | next(<stream>, <number>)"""),
    "test": _rule("""
        3* <tensor> < <number> | <number> >= <number> | <number> == <number> | <number> | 2* <flag>
        3* <test> and <test> | 3* <test> or <test> | not <test> | <number> < <tensor> <= <number>
        <whole> <= <whole> < <whole> != <whole> | <tensor> in (0.5, <number>)
        best is None or <tensor> < best | best is not None and best > <number> | <tensor> < least
        <test> if <test> else <test> | xp.any(xs > <tensor>)"""),
}

# Expressions that are the same at every depth.
FIXED = {
    "vector": _rule("2* xs | 2* row | (xs - <tensor>) | (row + xs)"),
    "tensors": _rule("""
        6* xs | 4* row | 2* reversed(xs) | 2* list(slots) | 2* (<tensor>, <tensor>) | 2* out[:]
        out[-2:] | sorted(out) | list(recent)"""),
    "stream": _rule("""
        (e@ for e@ in xs[:<whole>])
        2* above(<tensors>, <tensor!>) | (e@ + 1 for e@ in list(<tensors>) if e@ > 0)
        itertools.takewhile(lambda e@: e@ < 2, <tensors>) | map(abs, above(xs, 0))"""),
    "wholes": _rule("3* <short> | 3* <long>"),
    "short": _rule("""
        range(2) | 2* range(3) | range(4, 0, -2) | (0, 2, 1) | [<whole>, <whole>] | cells[:]
        reversed(range(3)) | range(0) | list(counts.values())"""),
    "long": _rule("""
        3* range(<index>) | 2* range(<whole>) | range(<whole>, <index>) | range(<index>, 0, -1)
        range(<whole>, 4, <whole> or 1) | reversed(range(<index>)) | range(1, <index>, 2)"""),
    "result": _rule("(<number>, <number>, <whole>) | 2* (<number>, steps, <whole!>)"),
    "error": _rule("""
        3* ValueError('raised #') | KeyError('raised #') | 2* Failure('raised #', <tensor>)"""),
    "caught": _rule("""
        3* ValueError | 2* Exception | LookupError | (ValueError, Failure) | ZeroDivisionError
        (AssertionError, NameError)"""),
    "manager": _rule("""
        2* Scope(state) | Scope(state) as m | 2* Forgiving(state) | tally(state) | Loud(state)
        2* contextlib.suppress(ValueError, IndexError) | contextlib.nullcontext(<tensor>) as u
        Forgiving(state if <test> else state), Scope(state)"""),
}

SIMPLE = _rule("""
    5* t = <tensor> | 3* u = <tensor> | 3* t = t + <number> | t, u = u, <tensor> | x = <tensor>
    4* k = <whole> | 4* k += <whole> | 2* m = <whole> | m -= 1 | k, m = m, <whole> | k = m = <whole>
    2* j = <index> | j = j + 1 | 2* rate = <real> | rate += <real> | 4* total = total + <number>
    total = <number> | 3* done = <flag> | 2* done = True | 4* best = <tensor> | best = None
    2* least = min(least, <tensor>) | 2* mode = 'b' | mode = 'c' if <test> else 'a'
    3* pair = (<tensor>, <whole>) | t, k = pair | 2* row = <vector> * 1 | 2* cells[0] += <whole>
    alias[<whole> % 3] = <whole> | cells[<whole>] = <whole> | cells.reverse() | slots[1] = <tensor>
    slots[<whole> % 2] = <tensor> | slots = [<tensor>, slots[0]] | 5* out.append(<tensor>)
    u = out.pop() | 2* table['weight'] = <tensor> | table['size'] += <whole>
    table.update(size=<whole>) | table = {'weight': <tensor>, 'size': <whole>}
    2* box.weight = <tensor> | box.size += <whole> | box.grow(<number>) | 2* pick = other
    cells = [<whole>, 1, cells[0]] | alias = cells[:] | alias = cells | box = Box(<tensor>, <whole>)
    pick = box if <test> else other | pick.size += 1 | pick.weight = <tensor>
    2* state.count += <whole> | 2* state.total = state.total + <number> | 4* late = <tensor>
    3* later = <whole> | 4* closure(<tensor>, <whole>) | assert <test> or x > 0, 'raised #'
    2* print(#, <whole>) | print(#, <flag>, mode) | print(f"# {<tensor!>:.2f} {<real!>}")
    print(#, isinstance(<number>, int), type(<whole> if <test> else <real>) is float)
    print(#, <flag> if <test> else <whole> or <real>)
    print(#) | print('# {} {}'.format(<real>, <whole>))
    3* found = (<tensor>, <whole>) | found = None | counts[mode] += 1 | counts['b'] = <whole>
    boxes[<whole> % 2].size += 1 | pick = boxes[<whole> % 2] | cells.sort() | x, y = y, <tensor>
    u = out.pop(0) | out.reverse() | 2* recent.append(<tensor>) | u = recent.popleft()
    out[-1] = <tensor> | out.clear() | 2* out.extend([<tensor>, y]) | t, *_ = slots
    cells[0], cells[1] = cells[1], <whole> | box, other = other, box | <test> and box.grow(<number>)
    print(#, cells, best is None) | 3* helper(xp, state, <tensor>, <tensor>, n, xs)""")

EXITS = _rule("5* break | 4* continue | 3* return <result> | 2* raise <error>")

# A `body` is that of a loop with a known limit on its trips, and an `open` that of one without.
NESTED = _blocks("""
    10* if <test>:
        <block>

    8* if <test>:
        <block>
    else:
        <block>

    2* if <test>:
        <block>
    elif <test>:
        <block>
    <otherwise>

    5* for i@ in <short>:
        <body:i>
    <otherwise>

    5* for i@ in <long>:
        <open:i>
    <otherwise>

    4* for e@ in <tensors>:
        <body:e>
    <otherwise>

    later = <whole>
    if <test>:
        del later

    2* for e@ in <stream>:
        <body:e>
    <otherwise>

    for i@, e@ in enumerate(<stream>):
        <body:i e>

    for i@ in descent(state, <index>):
        <open:i>
    <otherwise>

    for k in <wholes>:
        <open>

    for later in <wholes>:
        <open>

    for i@, e@ in enumerate(<tensors>):
        <body:i e>
    <otherwise>

    for i@, e@ in zip(<wholes>, <tensors>):
        <body:i e>

    for e@ in xp.stack([x, y] * 5):
        <body:e>

    for i@ in range(33):
        <simple>

    for i@ in itertools.count(<whole>):
        if i@ > <index>:
            break
        <open:i>

    3* c@ = 0
    while c@ < 3 and <test>:
        c@ += 1
        <open:c>
    <otherwise>

    2* q@ = <index>
    while q@ > 0:
        q@ = q@ - 2
        <open:q>
    <otherwise>

    2* c@ = 0
    while True:
        c@ += 1
        if c@ > <index>:
            break
        <open:c>

    c@ = 0
    while (c@ := c@ + 1) < 4 and not done:
        <open:c>

    c@ = 0
    while c@ < <index> % 4 and c@ < 3:
        stagelift.loop_options(max_iterations=4)
        c@ += 1
        <body:c>

    match <whole>:
        case 0:
            <block>
        case 1 | 2 if <test>:
            <block>
        case i@:
            <block:i>

    match <whole>, <flag>:
        case 1, True:
            <block>
        case k, False if <test>:
            <block>
        case i@, False if <test:i>:
            <block:i>

    match found:
        case None:
            <block>
        case e@, 0 | 1:
            <block:e>

    for i@ in countdown(state, 2):
        <body:i>
    <otherwise>

    match mode:
        case 'a':
            <block>
        case 'b':
            <block>

    4* try:
        <risky>
    except <caught>:
        <block>
    <otherwise>
    <finally>

    try:
        <risky>
    except Failure as error@:
        e@ = error@.value
        <block:e>
    except <caught>:
        <block>

    try:
        <risky>
    except <caught>:
        <simple>
        if <test>:
            raise

    try:
        <risky>
    except <caught> as error@:
        <block>
        raise Failure('raised #', <tensor>) from error@

    2* try:
        <risky>
    finally:
        <block>

    3* with <manager>:
        <risky>""")
