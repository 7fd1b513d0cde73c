"""What a function means and what a value holds, as digests."""

from stagelift.identity.known_types import register_digest
from stagelift.identity.snapshot import Snapshot, fingerprint

__all__ = ["Snapshot", "fingerprint", "register_digest"]
