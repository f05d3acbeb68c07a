"""Send a user's own functions and models to executors. What they use of tensorspan must be installed there."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import pickle
import sys
import tempfile
import types
import uuid
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from .ship import pickled, registry_lock
from .spark import is_connect

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

T = TypeVar("T")

# Code that is shipped gets new globals in every task, so what a Python worker keeps lives in a module of this name.
CACHE_MODULE = "_tensorspan_kept"
MOST_KEPT = 4

# Spark Connect refuses a message above 128 MiB by default, and one plan may hold several parcels.
ARTIFACT_FROM_BYTES = 16 << 20

_uploaded: weakref.WeakKeyDictionary[SparkSession, set[str]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Pickled:
    """A value as bytes, for one job. It is never stored."""

    key: str
    read_payload: Callable[[], bytes]
    has_accumulators: bool

    def open(self) -> Any:
        """A new copy."""
        return pickle.loads(self.read_payload())

    def open_once(self) -> Any:
        """This process's copy, so that a jitted function keeps its programs. An accumulator must be each task's own."""
        return self.open() if self.has_accumulators else once_per_process(self.key, self.open)


def pickle_for_tasks(value: object, session: SparkSession | None = None) -> Pickled:
    """Pickle a value. One that may be large needs the `session` whose tasks will open it.

    This is no method, since a parcel's class goes to executors by value, and the pickler's lock can't.
    """
    with registry_lock:  # while another thread holds it, tensorspan's own classes would go by value
        payload = pickled(value, _declare_fields)
    has_accumulators = b"_deserialize_accumulator" in payload
    return Pickled(uuid.uuid4().hex, send_to_tasks(payload, session), has_accumulators)


def send_to_tasks(data: bytes, session: SparkSession | None) -> Callable[[], bytes]:
    """Return a function that gives `data` inside one of the session's tasks, whatever its size.

    Classic Spark broadcasts a large function by itself. Over Connect, large data is uploaded as an artifact, in chunks.
    """
    if session is None or not is_connect(session) or len(data) < ARTIFACT_FROM_BYTES:
        return functools.partial(bytes, data)
    name = f"tensorspan-{hashlib.sha256(data).hexdigest()}"
    uploaded = _uploaded.setdefault(session, set())
    if name not in uploaded:
        with tempfile.TemporaryDirectory(prefix="tensorspan-") as folder:
            Path(folder, name).write_bytes(data)
            session.addArtifact(str(Path(folder, name)), file=True)
        uploaded.add(name)
    return functools.partial(_read_artifact, name)


def _read_artifact(name: str) -> bytes:
    from pyspark import SparkFiles

    return Path(SparkFiles.get(name)).read_bytes()


def once_per_process(key: Hashable, make: Callable[[], T]) -> T:
    """Only the few that were used last are kept."""
    kept = vars(sys.modules.setdefault(CACHE_MODULE, types.ModuleType(CACHE_MODULE))).setdefault("values", {})
    if key in kept:
        kept[key] = kept.pop(key)
    else:
        while len(kept) >= MOST_KEPT:
            del kept[next(iter(kept))]
        kept[key] = make()
    return kept[key]


def _is_equinox_class(thing: object) -> bool:
    return isinstance(thing, type) and "equinox" in sys.modules and issubclass(thing, sys.modules["equinox"].Module)


def _declare_fields(model: Any, reduced: Any) -> None:
    """Cloudpickle makes a notebook's class empty, and fills it in afterwards. Equinox tells JAX of a class's fields as
    it is made, so every `jit` would drop them.
    """
    if not _is_equinox_class(model):
        return
    namespace = reduced[1][3]
    fields = dataclasses.fields(model)
    namespace["__annotations__"] = {field.name: object for field in fields}
    for field in fields:
        is_static = field.metadata.get("static", False)
        namespace[field.name] = dataclasses.field(kw_only=True, metadata={"static": is_static})
    if not model.__dataclass_params__.init:  # or it would get a constructor in place of the one that it inherits
        namespace["__init__"] = _inherited_init(model)


def _inherited_init(model: type) -> Callable[..., None]:
    """That of the first class above it that has one. Its own, if it has one, comes with its other attributes."""
    return next(vars(base)["__init__"] for base in model.__mro__[1:] if "__init__" in vars(base))
