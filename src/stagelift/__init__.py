"""Stage, explain, edit and fingerprint Python array programs."""

from importlib import import_module
from typing import TYPE_CHECKING

from stagelift.errors import CacheWarning as CacheWarning
from stagelift.errors import EditError as EditError
from stagelift.errors import FingerprintError as FingerprintError
from stagelift.errors import SourceError as SourceError
from stagelift.errors import StageliftError as StageliftError
from stagelift.errors import StagingError as StagingError

if TYPE_CHECKING:
    from stagelift.caching.checkpointing import checkpoint as checkpoint
    from stagelift.compiling.api import jit as jit
    from stagelift.editing import edit as edit
    from stagelift.identity import fingerprint as fingerprint
    from stagelift.identity import register_digest as register_digest
    from stagelift.reports.explanation import explain as explain
    from stagelift.runtime.backend import Backend as Backend
    from stagelift.runtime.backend import register_backend as register_backend
    from stagelift.staging.api import convert as convert
    from stagelift.staging.api import do_not_convert as do_not_convert
    from stagelift.staging.api import host_call as host_call
    from stagelift.staging.api import loop_options as loop_options
    from stagelift.staging.api import to_source as to_source

__version__ = "0.1.0"

# Public names load on first use, so that `import stagelift` costs next to nothing.
_HOMES: dict[str, str] = {
    "explain": "reports.explanation",
    "checkpoint": "caching.checkpointing",
    "jit": "compiling.api",
    "edit": "editing",
    "fingerprint": "identity",
    "register_digest": "identity",
    "Backend": "runtime.backend",
    "register_backend": "runtime.backend",
    "convert": "staging.api",
    "do_not_convert": "staging.api",
    "host_call": "staging.api",
    "loop_options": "staging.api",
    "to_source": "staging.api",
}

__all__ = ["EditError", "FingerprintError", "SourceError", "StageliftError", "StagingError"]
__all__ += ["CacheWarning", *_HOMES]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'stagelift' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"stagelift.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
