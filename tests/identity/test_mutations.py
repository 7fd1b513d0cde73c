"""Random programs: changing what one does changes its fingerprint, and renaming never does."""

import ast
import itertools
import linecache
import random
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from stagelift import fingerprint

# Each use of a name is written `$name`, so that renaming is substitution.
TEMPLATE = """
$rate, $table = {n}, [{n}, {n}]

def $helper($p, $q={n}):
    $a, $b = $p, $q
    return {simple}

class Box:
    size = {n}
    def grow($self, $a):
        $b = $self.size
        return {simple}

def $make($b):
    return lambda $a: {simple}

$closure = $make({n})

def $main($a, $b={n}):
    $items = $alias = [$a]
{body}
    return $a, $b, $items, $alias
"""
NAMES = sorted(set(re.findall(r"\$(\w+)", TEMPLATE)) | {"i", "inner", "error"})
OPERATORS = [ast.Add, ast.Sub, ast.Mult, ast.BitXor]
numbers = itertools.count()


def expression(rng, depth, calls=True):
    forms = ["$a", "$b", "$rate", str(rng.randrange(5)), "$table[$a % 2]"]
    if depth:
        forms = ["({} + {})", "({} - {})", "({} * 2)", "({} if {} < {} else $b)", "max({}, {})"]
        forms += ["sum([$i - {} for $i in range(3)])", "(lambda $a, $b: {})($b, {})"]
    if depth and calls:
        forms += ["$helper({})", "$helper($q={}, $p={})", "Box().grow({})", "$closure({})"]
    form = rng.choice(forms)
    return form.format(*(expression(rng, depth - 1, calls) for _ in range(form.count("{}"))))


def statements(rng, depth):
    forms = ["$a = {e}", "$b -= {e}", "$a, $b = $b, {e}", "$items += [{e}]", "$alias = [{e}]"]
    if depth:
        forms += [
            "if {e} > 2:\n{block}\nelse:\n{block}",
            "for $i in range(2):\n{block}",
            "def $inner($p={e}):\n    nonlocal $b\n    $b += $p\n$inner()",
            "try:\n    $a //= {e}\nexcept ZeroDivisionError as $error:\n{block}",
        ]
    fill = {
        "e": lambda: expression(rng, rng.randrange(3)),
        "block": lambda: statements(rng, depth - 1),
    }
    chosen = "\n".join(rng.choices(forms, k=rng.randint(1, 3)))
    return re.sub("(?m)^", "    ", re.sub(r"\{(\w+)\}", lambda hole: fill[hole[1]](), chosen))


def program(rng):
    fill = {
        "n": lambda: str(rng.randrange(5)),
        "simple": lambda: expression(rng, 2, calls=False),
        "body": lambda: statements(rng, 2),
    }
    return re.sub(r"\{(\w+)\}", lambda hole: fill[hole[1]](), TEMPLATE)


def load(text, name="main"):
    filename = f"<program {next(numbers)}>"
    linecache.cache[filename] = len(text), None, text.splitlines(True), filename
    namespace = {"__name__": "program"}
    exec(compile(text, filename, "exec"), namespace)
    return namespace[name]


def behaviour(function):
    def outcome(arguments):
        try:
            return repr(function(*arguments))
        except Exception as error:
            return type(error).__name__

    return [outcome(arguments) for arguments in [(0,), (3,), (-2, 5), (7, 1)]]


def mutate(text, rng):
    """Change one thing inside a function."""
    tree = ast.parse(text)
    nodes = [n for top in tree.body[1:] if isinstance(top, ast.stmt) for n in ast.walk(top)]
    node = rng.choice([n for n in nodes if getattr(n, "id", "") != "make"])
    if isinstance(node, ast.Constant):
        node.value = rng.choice([node.value + 1, float(node.value), bool(node.value)])
    elif isinstance(node, ast.BinOp | ast.AugAssign):
        node.op = rng.choice(OPERATORS)()
    elif isinstance(node, ast.Name):
        node.id = rng.choice(["a", "b", "rate", "items", "alias", "i", "p", "min"])
    elif isinstance(node, ast.arguments):
        node.args.reverse()
    elif isinstance(node, ast.Call) and node.keywords:
        node.keywords[0].arg, node.keywords[1].arg = node.keywords[1].arg, node.keywords[0].arg
    elif isinstance(node, ast.Call):
        node.args.reverse()
    elif isinstance(node, ast.If | ast.IfExp):
        node.body, node.orelse = node.orelse, node.body
    elif isinstance(getattr(node, "body", None), list):
        node.body[rng.randrange(len(node.body))] = ast.Pass()
    return ast.unparse(tree)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32))
def test_a_change_in_behaviour_changes_the_fingerprint(seed):
    rng = random.Random(seed)
    text = program(rng).replace("$", "")
    original = load(text)
    expected, key, changes = behaviour(original), fingerprint(original), 0
    while changes < 6:
        mutant_text = mutate(text, rng)
        try:
            mutant = load(mutant_text)
        except Exception:
            continue
        if behaviour(mutant) != expected:
            changes += 1
            assert fingerprint(mutant) != key, f"{text}\nbecame\n{mutant_text}"


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.permutations([*NAMES, "größe", "_", "v0", "g0"]))
def test_a_consistent_renaming_keeps_the_fingerprint(seed, new_names):
    text = program(random.Random(seed))
    renaming = dict(zip(NAMES, new_names))
    original = load(text.replace("$", ""))
    text = re.sub(r"(?m)^(def .*:)$", r'\1  # A comment.\n\n    "A docstring."', text)
    renamed = load(re.sub(r"\$(\w+)", lambda use: renaming[use[1]], text), renaming["main"])
    assert behaviour(renamed) == behaviour(original)
    assert fingerprint(renamed) == fingerprint(original)
