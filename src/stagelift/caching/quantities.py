"""Sizes and durations as people write them."""

import datetime
import re

_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def _parse(amount: float | str, units: dict[str, int], expected: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*(?:e[+-]?\d+)?) ?([a-z]*)", str(amount).strip().lower())
    if match is None or match[2] not in units:
        raise ValueError(f"expected {expected}, got {amount!r}")
    return float(match[1]) * units[match[2]]


def parse_size(size: float | str) -> int:
    return int(_parse(size, _BYTES, "a size such as 1000000, '500MB' or '2GiB'"))


def parse_duration(duration: float | str | datetime.timedelta) -> float:
    if isinstance(duration, datetime.timedelta):
        duration = duration.total_seconds()
    return _parse(duration, _SECONDS, "a duration such as 90, '15m', '12h' or '30d'")
