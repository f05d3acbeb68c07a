"""Send a user's functions and models to executors. If they use tensorspan, it must be installed there."""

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

from .ship import Reducer, pickled, registry_lock
from .spark import is_connect

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

T = TypeVar("T")

# Code pickled by value gets new globals in every task, so a Python worker keeps its cache in a module of this name.
CACHE_MODULE = "_tensorspan_cache"
MAX_CACHED_VALUES = 4

# By default Spark Connect refuses a message above 128 MiB, and one plan may hold several pickled values.
ARTIFACT_FROM_BYTES = 16 << 20

_uploaded: weakref.WeakKeyDictionary[SparkSession, set[str]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Pickled:
    """A pickled value that the tasks of one job can load. It is never stored."""

    key: str
    read_payload: Callable[[], bytes]
    has_accumulators: bool

    def open(self) -> Any:
        """Unpickle a new copy of the value."""
        return pickle.loads(self.read_payload())

    def open_once(self) -> Any:
        """Return this process's cached copy, so that a jitted function keeps its compiled programs.

        A value that holds Spark accumulators is not cached, because each task needs its own.
        """
        return self.open() if self.has_accumulators else once_per_process(self.key, self.open)


def pickle_for_tasks(value: object, session: SparkSession | None = None) -> Pickled:
    """Pickle a value for Spark's tasks. If it may be large, pass the `session` whose tasks will open it.

    This is not a method of `Pickled`, because that class is itself pickled by value, and `registry_lock` can't be.
    """
    # While another thread holds the lock, tensorspan's own classes would be pickled by value.
    with registry_lock:
        payload = pickled(value, _reduce_with_equinox_fields)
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
    """Return `make()`, cached under `key` in this process. Only the `MAX_CACHED_VALUES` last used values are kept."""
    cache = vars(sys.modules.setdefault(CACHE_MODULE, types.ModuleType(CACHE_MODULE))).setdefault("values", {})
    if key in cache:
        cache[key] = cache.pop(key)
    else:
        while len(cache) >= MAX_CACHED_VALUES:
            del cache[next(iter(cache))]
        cache[key] = make()
    return cache[key]


def _is_equinox_class(thing: object) -> bool:
    return isinstance(thing, type) and "equinox" in sys.modules and issubclass(thing, sys.modules["equinox"].Module)


def _reduce_with_equinox_fields(model: Any, default: Reducer) -> Any:
    """Add an Equinox class's fields to the namespace from which cloudpickle will recreate the class.

    Cloudpickle creates a notebook's class empty, and fills it in afterwards. Equinox registers a class's fields with
    JAX when the class is created, so without this every `jit` would drop them.
    """
    reduced = default(model)
    if reduced is NotImplemented or not _is_equinox_class(model):
        return reduced
    namespace = reduced[1][3]
    fields = dataclasses.fields(model)
    namespace["__annotations__"] = {field.name: object for field in fields}
    for field in fields:
        is_static = field.metadata.get("static", False)
        namespace[field.name] = dataclasses.field(kw_only=True, metadata={"static": is_static})
    # Without this, the class would get a generated constructor in place of the one that it inherits.
    if not model.__dataclass_params__.init:
        namespace["__init__"] = _inherited_init(model)
    return reduced


def _inherited_init(model: type) -> Callable[..., None]:
    """Return the nearest base class's `__init__`. Cloudpickle restores the class's own later, if it has one."""
    return next(vars(base)["__init__"] for base in model.__mro__[1:] if "__init__" in vars(base))
