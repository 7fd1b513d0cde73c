"""Finds what generated code calls, by the names that it uses."""

import functools
from collections.abc import Sequence
from importlib import import_module
from typing import Any

# Imported on first use, since most of these lead back to the code that compiles.
_MODULES = {
    "builtins": "id int slice type",
    "stagelift.runtime": "plain",
    "stagelift.runtime.branching": "made",
    "stagelift.runtime.choices": "bound",
    "stagelift.runtime.indexing": "window",
    "stagelift.runtime.operators": "as_text is_ is_not shown",
    "stagelift.staging.access": "attribute getitem rows subscripted target",
    "stagelift.staging.calls": "callee callee_for_effect redefined",
    "stagelift.staging.generators": "Visitor expression visited",
    "stagelift.staging.handlers": "Managed",
    "stagelift.staging.hooks": "after_statement assign before_loop before_try decided delegated "
    "is_finishing iterate namespaces ours outside_regions spread_out staged subject test "
    "watch without_ours",
    "stagelift.staging.interpreter": "interpret resume",
    "stagelift.staging.iterables": "collect each when",
    "stagelift.staging.plan": "Handover",
    "stagelift.staging.protocols": "and_ as_bool binary chained if_ in_ in_place iterable "
    "not_ not_in or_ truth unary watched",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}


def find(name: str, sites: Sequence[Any] = ()) -> Any:
    """A name that is a number stands for one of `sites`."""
    return sites[int(name)] if name.isdigit() else _named(name)


@functools.cache
def _named(name: str) -> Any:
    return getattr(import_module(_HOMES[name]), name)
