"""Compile the classes in java/ inside the driver's JVM when they are first needed.

The compiler is Janino, which every Spark includes for its own generated code. So users need no JDK, the package ships
no binary, and the classes link to whichever Spark and Scala are running. Janino supports neither generics nor lambdas.
"""

from __future__ import annotations

import contextlib
import hashlib
import threading
import weakref
import zipfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from py4j.java_gateway import JavaObject
from pyspark import SparkContext, SparkFiles

from .._base.errors import Declined

# Each context's compiled classes, or the reason why compiling them failed.
_compiled: weakref.WeakKeyDictionary[SparkContext, CompiledClasses | str] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class CompiledClasses:
    def __init__(self, context: SparkContext) -> None:
        self._jvm: JavaObject = context._jvm
        self._gateway = context._gateway
        sources = _sources()
        # Two versions of tensorspan may meet in one JVM, so each has a package of its own.
        self.package = f"tensorspan_{hashlib.sha256(''.join(sources).encode()).hexdigest()[:12]}"
        self._compiler = getattr(self._jvm, "org.codehaus.janino.SimpleCompiler")()
        self._compiler.setParentClassLoader(context._jsc.getClass().getClassLoader())
        self._compiler.cook(_merge_sources(self.package, sources))
        self._constructors: dict[str, JavaObject] = {}
        self._sent = False

    def new(self, name: str, *arguments: object) -> JavaObject:
        """Create an instance of the class `name`. This uses reflection, because py4j can't see these classes."""
        if name not in self._constructors:
            loaded = self._compiler.getClassLoader().loadClass(f"{self.package}.{name}")
            self._constructors[name] = loaded.getConstructors()[0]
        return self._constructors[name].newInstance(self._jvm.PythonUtils.toArray(list(arguments)))

    def send_to_executors(self, context: SparkContext) -> None:
        """Add the classes to the application as a jar, once. Spark deletes the jar's folder when it stops."""
        with _lock:
            if self._sent:
                return
            path = Path(SparkFiles.getRootDirectory(), "tensorspan", f"{self.package}.jar")
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with zipfile.ZipFile(path, "w") as jar:
                for name, code in self._compiler.getBytecodes().items():
                    jar.writestr(f"{name.replace('.', '/')}.class", bytes(code))
            context._jsc.addJar(path.as_uri())
            self._sent = True


def classes_of(context: SparkContext) -> CompiledClasses:
    """Return the context's classes, compiling them on first use. Raises `Declined` if the JVM doesn't allow that."""
    with _lock:
        if context not in _compiled:
            try:
                with decline_on_error("the driver's JVM can't compile its Java classes"):
                    _compiled[context] = CompiledClasses(context)
            except Declined as reason:
                _compiled[context] = str(reason)
        classes = _compiled[context]
    if isinstance(classes, str):
        raise Declined(classes)
    return classes


@contextlib.contextmanager
def decline_on_error(problem: str) -> Iterator[None]:
    """Turn an error in Spark's private calls, which a platform may forbid or lack, into `Declined`.

    An error in the query itself is not lost, because the next route raises it again.
    """
    try:
        yield
    except (Declined, InterruptedError):
        raise
    except Exception as error:
        cause = str(getattr(error, "java_exception", error)).strip().partition("\n")[0]
        raise Declined(f"{problem} ({cause[:300]})") from error


def _sources() -> list[str]:
    files = sorted(resources.files(__package__).joinpath("java").iterdir(), key=lambda file: file.name)
    return [file.read_text("utf-8") for file in files if file.name.endswith(".java")]


def _merge_sources(package: str, sources: list[str]) -> str:
    """Merge the source files into one text with all imports at its top, as Janino's `SimpleCompiler` requires."""
    lines = [line for source in sources for line in source.splitlines() if not line.startswith("package ")]
    imports = {line for line in lines if line.startswith("import ")}
    return "\n".join([f"package {package};", *sorted(imports), *(line for line in lines if line not in imports)])
