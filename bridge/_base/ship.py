"""Send our own code to executors, which may not have tensorspan."""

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
from collections.abc import Callable, Iterator
from typing import Any

from .errors import ConversionError, DamagedError, DatasetError, Declined, FeatureError

PACKAGE = __name__.partition(".bridge")[0]
MARK = "tensorspan-error:"
ERRORS = {kind.__name__: kind for kind in (ConversionError, DamagedError, DatasetError, Declined, FeatureError)}

MANY_OBJECTS = 30_000

# Dataclasses tell these by identity. With copies, as Spark 3.5's cloudpickle makes them, a class has no fields.
DATACLASS_MARKERS = ("MISSING", "_FIELD", "_FIELD_CLASSVAR", "_FIELD_INITVAR")

registry_lock = threading.Lock()


def pickled(value: object, amend: Callable[[Any, Any], None] | None = None) -> bytes:
    """By Spark's cloudpickle. `amend` gets each class or function that goes by value, and its recipe."""
    from pyspark import cloudpickle

    markers = {id(getattr(dataclasses, name)): name for name in DATACLASS_MARKERS}

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, thing: Any) -> Any:
            if id(thing) in markers:
                return getattr, (dataclasses, markers[id(thing)])
            reduced = super().reducer_override(thing)
            if amend and reduced is not NotImplemented:
                amend(thing, reduced)
            return reduced

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def ship_by_value(function: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    """A function for `mapInArrow` or `mapPartitions` that carries all that it uses of tensorspan.

    Cloudpickle would send only the names of installed functions. So that it can follow them, code that runs
    on executors imports its own package at the top of a file, never inside a function.
    """
    from pyspark import cloudpickle

    with registry_lock, contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(PACKAGE + ".") and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        payload = pickled(with_encoded_errors(function))

    def run(batches):  # type: ignore[no-untyped-def]  # pyspark inspects annotations
        yield from pickle.loads(payload)(batches)

    return run


def ship_task(function: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    """As `shipped`, for a function that works with NumPy and pyarrow in one of Spark's own Python workers."""
    return ship_by_value(functools.partial(_with_frozen_gc, function))


def _with_frozen_gc(function: Callable[[Any], Iterator[Any]], elements: Any) -> Iterator[Any]:
    """Spark collects garbage after every task, and visiting all of NumPy's and pyarrow's objects takes longer than a
    small partition does. So exempt those that are alive, which in a worker's life happens once or twice.
    """
    if len(gc.get_objects()) > MANY_OBJECTS:
        gc.collect()
        gc.freeze()
    return function(elements)


def with_encoded_errors(function: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    """A function for `mapInArrow` whose errors `executor_errors` can raise again on the driver."""

    def run(batches):  # type: ignore[no-untyped-def]  # pyspark inspects annotations
        try:
            yield from function(batches)
        except (ConversionError, DatasetError, Declined, FeatureError) as error:
            # Only a traceback's text reaches the driver. Hex survives its quoting and line wrapping.
            raise RuntimeError(
                f"{error}\n{MARK}{json.dumps([type(error).__name__, str(error)]).encode().hex()}"
            ) from None

    return run


@contextlib.contextmanager
def executor_errors() -> Iterator[None]:
    """Raise, as itself, an error that a shipped function raised."""
    try:
        yield
    except Exception as error:
        if found := re.search(MARK + r"((?:[0-9a-f]{2})+)", str(error)):
            kind, message = json.loads(bytes.fromhex(found[1]))
            raise ERRORS[kind](message) from None
        raise
