"""Send tensorspan's own code to executors, where it may not be installed, and bring their errors back.

A task carries only the functions and classes that it uses, pickled by value. With `addPyFile`, executors would import
whole modules, so they would need all of tensorspan's dependencies, and a reused Python worker would keep whichever
version of the package it had imported first.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import io
import json
import pickle
import re
import sys
import threading
import types
import zipimport
from collections.abc import Callable, Iterator
from typing import Any

from .errors import ConversionError, DamagedError, DatasetError, Declined, FeatureError

PACKAGE = __name__.partition(".bridge")[0]
ERROR_MARKER = "tensorspan-error:"
ERRORS = {kind.__name__: kind for kind in (ConversionError, DamagedError, DatasetError, Declined, FeatureError)}

FREEZE_FROM_OBJECTS = 30_000

# `dataclasses` compares these sentinels by identity. Spark 3.5's cloudpickle copies them, which would leave a class
# with no fields.
DATACLASS_MARKERS = ("MISSING", "_FIELD", "_FIELD_CLASSVAR", "_FIELD_INITVAR")

Reducer = Callable[[Any], Any]

registry_lock = threading.Lock()
_reduced_functions: dict[types.FunctionType, Any] = {}


def pickled(value: object, reduce: Callable[[Any, Reducer], Any]) -> bytes:
    """Pickle a value with Spark's cloudpickle.

    `reduce(obj, default)` returns how to pickle an object, as `Pickler.reducer_override` does. `default(obj)` gives
    cloudpickle's own answer, which is `NotImplemented` unless `obj` is a class or function that goes by value.
    """
    from pyspark import cloudpickle

    markers = {id(getattr(dataclasses, name)): name for name in DATACLASS_MARKERS}

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, obj: Any) -> Any:
            if id(obj) in markers:
                return getattr, (dataclasses, markers[id(obj)])
            if type(obj) is functools.cached_property:  # Before Python 3.12, it holds a lock.
                return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
            return reduce(obj, super().reducer_override)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def ship_by_value(function: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    """Wrap a function for `mapInArrow` or `mapPartitions` so that it carries all tensorspan code that it uses.

    By default, cloudpickle sends only the names of installed functions. It finds the code to send through globals, so
    code that runs on executors must import tensorspan's modules at the top of a file, never inside a function.
    """
    from pyspark import cloudpickle

    with registry_lock, contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(PACKAGE + ".") and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        payload = pickled(_with_encoded_errors(function), _reduce_with_cache)

    def run(batches):  # type: ignore[no-untyped-def]  # pyspark inspects annotations
        yield from pickle.loads(payload)(batches)

    return run


def _reduce_with_cache(obj: Any, default: Reducer) -> Any:
    """Reuse the reduce tuples of tensorspan's top-level functions and methods while their globals stay the same.

    To make one, cloudpickle scans all of `sys.modules`, which takes most of the time of pickling a task.
    """
    is_own_function = isinstance(obj, types.FunctionType) and str(obj.__module__).startswith(PACKAGE + ".")
    if not is_own_function or obj.__closure__ or "<locals>" in obj.__qualname__:
        return default(obj)
    reduced = _reduced_functions.get(obj, NotImplemented)
    if reduced is NotImplemented or _has_stale_globals(obj, reduced):
        reduced = _reduced_functions[obj] = default(obj)
    return reduced


def _has_stale_globals(function: types.FunctionType, reduced: Any) -> bool:
    _, attributes = reduced[2]
    return any(function.__globals__.get(name) is not value for name, value in attributes["__globals__"].items())


def ship_task(function: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    """Like `ship_by_value`, for a function that uses NumPy and pyarrow in one of Spark's own Python workers."""
    return ship_by_value(functools.partial(_in_tuned_worker, function))


def _in_tuned_worker(function: Callable[[Any], Iterator[Any]], elements: Any) -> Iterator[Any]:
    _freeze_gc()
    _forget_zip_importers()
    return function(elements)


def _freeze_gc() -> None:
    """Exempt the objects that are alive from garbage collection, if there are many.

    Spark collects garbage after every task, and visiting all of NumPy's and pyarrow's objects takes longer than
    processing a small partition. The freeze happens once or twice in a worker's life.
    """
    if len(gc.get_objects()) > FREEZE_FROM_OBJECTS:
        gc.collect()
        gc.freeze()


def _forget_zip_importers() -> None:
    """Drop the cached importers of zip files, which Python makes anew when an import needs one.

    Spark 3.5 and 4.0 invalidate the import caches before each task. Each of these importers then reads its whole
    archive's index again, and pyspark has one for every subpackage. That can take a tenth of a second for each task.
    """
    for path, importer in list(sys.path_importer_cache.items()):
        if isinstance(importer, zipimport.zipimporter):
            del sys.path_importer_cache[path]


def _with_encoded_errors(function: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    """Wrap a function for `mapInArrow` so that `executor_errors` can raise its errors again on the driver."""

    def run(batches):  # type: ignore[no-untyped-def]  # pyspark inspects annotations
        try:
            yield from function(batches)
        except Exception as error:
            # Errors are matched by name, because an installed tensorspan has other classes than those sent by value.
            if type(error).__name__ not in ERRORS or not type(error).__module__.startswith(PACKAGE):
                raise
            # Only a traceback's text reaches the driver. Hex survives its quoting and line wrapping.
            raise RuntimeError(
                f"{error}\n{ERROR_MARKER}{json.dumps([type(error).__name__, str(error)]).encode().hex()}"
            ) from None

    return run


@contextlib.contextmanager
def executor_errors() -> Iterator[None]:
    """Turn Spark's report of a failed task back into the tensorspan error that the task raised, if there was one."""
    try:
        yield
    except Exception as error:
        if match := re.search(ERROR_MARKER + r"((?:[0-9a-f]{2})+)", str(error)):
            kind, message = json.loads(bytes.fromhex(match[1]))
            raise ERRORS[kind](message) from None
        raise
