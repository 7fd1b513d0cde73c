"""What a call takes from outside the program, as states by label, such as "file data.csv"."""

import importlib
import math
import os
import sys
from collections.abc import Container, Mapping

from stagelift.caching import generators
from stagelift.errors import FingerprintError
from stagelift.identity import files
from stagelift.identity.forms import digest_of
from stagelift.identity.origins import package_of_module
from stagelift.identity.snapshot import CallDigest, Snapshot

ANY = "any"  # The state of something that the call names, and only appends to.
_LARGEST_PROBE_READ = 16 << 20
_FILE_TIME_WORDS = ("getmtime", "getctime", "st_mtime", "st_mtime_ns", "st_ctime")
_WORKING_FOLDER_WORDS = ("getcwd", "cwd", "abspath", "realpath", "resolve", "absolute")


def _module_digest(name: str) -> str:
    try:
        module = importlib.import_module(name)
    except Exception:
        return "missing"
    try:
        call = Snapshot(module).call({})
    except FingerprintError:
        return files.file_digest(str(module.__file__))
    return digest_of((call.key, sorted(call.files().items())))


_STATES = {
    "file": files.file_digest,
    "stamp": files.stamp,
    "folder": files.tree_digest,
    "listing": files.listing_digest,
    "variable": lambda name: digest_of(os.environ.get(name)),
    "environment": lambda _: digest_of(sorted(os.environ)),
    "cwd": lambda _: digest_of(os.getcwd()),
    "module": _module_digest,
    "generator": generators.digest,
}


def state_of(label: str) -> str:
    kind, _, name = label.partition(" ")
    return _STATES[kind](name)


def current(reads: Mapping[str, str], named: Mapping[str, str]) -> dict[str, str]:
    """What `reads` would be if it were recorded now, given the files that the call names."""
    return dict(named) | {
        label: ANY if state == ANY else named.get(label) or state_of(label)
        for label, state in reads.items()
    }


class Recording:
    """Collects the reads of one running call. `watching.py` tells it what happens."""

    def __init__(self, owner: object, digest: CallDigest, named: dict[str, str]) -> None:
        self.owner, self.digest, self.named = owner, digest, dict(named)
        self.inputs: dict[str, str] = {}
        self.outputs: dict[str, str] = {}  # absolute path -> label
        self.logs: set[str] = set()  # absolute paths
        self.new_folders: tuple[str, ...] = ()
        self.scratch: tuple[str, ...] = ()  # temporary files and folders of packages
        self.expires = math.inf
        self.draws: dict[str, bytes] = {}  # the states in which it left the random generators
        self._tested: set[str] = set()  # paths whose state the user's code may have acted on
        self.library_variables: set[str] = set()  # labels of those that packages set for themselves
        self.unheard: Container[str] = ()  # packages whose looks at the environment do not count
        self._start = os.getcwd()
        self._module_count = len(sys.modules)
        self._generators = generators.states(digest.libraries, digest.uses_packages())
        self._generator_digests = {n: generators.digest(n, s) for n, s in self._generators.items()}

    def _label(self, kind: str, path: str) -> str:
        """A relative path stays so, for a later call may be made from another folder."""
        return f"{kind} {path if os.getcwd() == self._start else os.path.abspath(path)}"

    def _made(self, whole: str) -> bool:
        return whole in self.outputs or os.path.join(whole, "").startswith(self.new_folders)

    def read(self, label: str) -> None:
        if label not in self.inputs:
            self.inputs[label] = state_of(label)

    def read_path(self, kind: str, path: str) -> None:
        if not self._made(os.path.abspath(path)):
            self.read(self._label(kind, path))

    def probed(self, path: str, by_user: bool) -> None:
        """The call asked about a file, as native readers often do before they open one."""
        if not self._made(os.path.abspath(path)):
            label = self._label("stamp" if self._counts_by_stamp(path) else "file", path)
            if by_user:
                self._tested.add(os.path.abspath(path))
            if label not in self.named:
                self.named[label] = state_of(label)

    def _counts_by_stamp(self, path: str) -> bool:
        timed = not self.digest.words.isdisjoint(_FILE_TIME_WORDS)
        return os.path.isfile(path) and (timed or os.path.getsize(path) > _LARGEST_PROBE_READ)

    def wrote(self, path: str) -> None:
        self.outputs[os.path.abspath(path)] = self._label("file", path)

    def adopt(self, reads: Mapping[str, str], expires: float) -> None:
        """Take on the reads of a cached call that this one made."""
        self.expires = min(self.expires, expires)
        for label, state in reads.items():
            kind, _, name = label.partition(" ")
            if state == ANY:
                self.logs.add(os.path.abspath(name))
            elif kind in ("file", "stamp", "folder", "listing"):
                self.read_path(kind, name)
            elif kind != "generator":
                self.inputs.setdefault(label, state)

    def finish(self) -> tuple[dict[str, str], list[str]]:
        """The reads, and the labels of those that did not stay the same during the call."""
        reads, before = self.digest.files(), dict(self.inputs)
        rewritten = self._tested & self.outputs.keys()
        for label in {*reads, *self.named}:
            kind, _, name = label.partition(" ")
            whole = os.path.abspath(name)
            if whole in self.logs:
                reads[label] = ANY
            elif kind == "folder" and self._wrote_in(whole):
                reads |= self._earlier_files(name) | {label: ANY}
            elif label in self.named and (not self._made(whole) or whole in rewritten):
                before[label] = self.named[label]
        changed = [label for label, state in before.items() if self._changed(label, state)]
        kept = [
            label for path, label in list(self.outputs.items()) if not path.startswith(self.scratch)
        ]
        outputs = {label: state_of(label) for label in kept}
        reads |= {label: state for label, state in outputs.items() if state != "missing"}
        reads |= {label: state_of(label) for label in self._implicit()}
        return reads | self._random_draws() | before, changed

    def _changed(self, label: str, state: str) -> bool:
        kind, _, name = label.partition(" ")
        if kind == "file" and os.path.abspath(name) in self.logs:
            return True  # The call read what it appends to.
        return label not in self.library_variables and state_of(label) != state

    def _wrote_in(self, folder: str) -> bool:
        return any(path.startswith(folder + os.sep) for path in (*self.outputs, *self.logs))

    def _earlier_files(self, folder: str) -> dict[str, str]:
        """A folder for output gains files from other calls, so only its present ones count."""
        states = files.tree_states(folder).items()
        return {k: v for k, v in states if os.path.abspath(k.partition(" ")[2]) not in self.logs}

    def _implicit(self) -> list[str]:
        """The working folder if the code asks for it, and modules that it loads by name."""
        labels = [] if self.digest.words.isdisjoint(_WORKING_FOLDER_WORDS) else ["cwd"]
        by_name, strings = self.digest.imports_by_name(), self.digest.strings()
        if not by_name and len(sys.modules) == self._module_count:
            return labels
        own = ("__main__", "__mp_main__", getattr(self.owner, "__module__", None))
        for position, (name, module) in enumerate(list(sys.modules.items())):
            is_new = position >= self._module_count
            if not (is_new or by_name) or name in own or package_of_module(name):
                continue
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
                named = is_new or not strings.isdisjoint((name, name.rpartition(".")[2]))
                labels.append(f"module {name}" if named else f"file {file}")
        return labels

    def _random_draws(self) -> dict[str, str]:
        reads, words = {}, self.digest.words
        now = generators.states(self.digest.libraries, self.digest.uses_packages())
        for name, state in now.items():
            if generators.is_seeded_by(name, words):
                if state != self._generators.get(name):
                    self.draws[name] = state
            elif state != self._generators.get(name, state):
                reads[f"generator {name}"] = before = self._generator_digests[name]
                if before != generators.UNSEEDED:
                    self.draws[name] = state
        return reads
