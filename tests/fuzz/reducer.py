"""Makes a failing program small, by edits to its tree.

Each try costs a compilation, and edits to the tape would need hundreds more of them.
"""

import ast


def reduce(source, still_fails):
    """The smallest program found for which `still_fails(source)` holds."""
    tried, previous = set(), None
    while source != previous:
        previous, position = source, 0
        while True:
            tree = ast.parse(source)
            edits = [*_edits(tree, ast.stmt), *_edits(tree, ast.expr)]
            if position >= len(edits):
                break
            smaller = _applied(tree, *edits[position])
            if smaller and smaller not in tried and still_fails(smaller):
                source = smaller
            else:
                position += 1
            tried.add(smaller)
    return source


def _edits(tree, kind):
    """Each (holder, field, index, replacement), outermost first."""
    for function in tree.body:
        for holder in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            for field, value in ast.iter_fields(holder):
                children = enumerate(value) if type(value) is list else [(None, value)]
                for index, node in children:
                    if isinstance(node, kind):
                        yield from ((holder, field, index, new) for new in _simpler(node))


def _simpler(node):
    if isinstance(node, ast.stmt):
        parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
        blocks = (getattr(p, name, None) for p in parts for name in ("body", "orelse", "finalbody"))
        return [[], *filter(None, blocks)]
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.IfExp | ast.UnaryOp | ast.NamedExpr):
        return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    if isinstance(node, ast.Call | ast.Subscript):
        return [ast.Name("x"), ast.Constant(1)]
    return []


def _applied(tree, holder, field, index, new):
    if index is None:
        setattr(holder, field, new)
    else:
        siblings = getattr(holder, field)
        siblings[index : index + 1] = new if type(new) is list else [new]
        if not siblings and field == "body":
            siblings.append(ast.Pass())
    try:
        source = ast.unparse(tree) + "\n"
        compile(source, "generated", "exec")
    except SyntaxError:
        return None
    return source
