"""Names that never collide."""

import keyword
import re
import unicodedata
from collections.abc import Iterable

_IDENTIFIER = re.compile(r"(?<![.\w])[^\W\d]\w*")


def identifiers(source: str) -> set[str]:
    """Every word that could be a variable, as Python normalises it."""
    return set(_IDENTIFIER.findall(unicodedata.normalize("NFKC", source)))


def is_variable(name: object) -> bool:
    is_word = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
    return is_word and name != "__debug__"


def stem(label: str) -> str:
    """A word to start a variable's name with: `BatchNorm2d` gives `batch_norm2d`."""
    snake = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", label).lower()
    word = re.sub(r"\W", "", snake).strip("_")
    return word if word.isidentifier() else "value"


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, label: str) -> str:
        count = self._counts.get(label, 0)
        name = f"{label}_{count}" if count else label
        while name in self.taken:
            count += 1
            name = f"{label}_{count}"
        self._counts[label] = count + 1
        self.taken.add(name)
        return name

    def release(self, name: str) -> None:
        """Take back the latest name."""
        self.taken.discard(name)
        label, _, count = name.rpartition("_")
        if count.isdecimal() and self._counts.get(label) == int(count) + 1:
            self._counts[label] -= 1
        elif self._counts.get(name) == 1:
            del self._counts[name]
