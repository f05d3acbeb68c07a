"""The classes in java/, compiled inside the driver's JVM when they are first needed.

The compiler is Janino, which every Spark carries for its own generated code. So there is no JDK to ask for and no
binary to ship, and the classes link to whichever Spark and Scala are running. Janino knows no generics and no lambdas.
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

_compiled: weakref.WeakKeyDictionary[SparkContext, Classes | str] = weakref.WeakKeyDictionary()  # or why there are none
_lock = threading.Lock()


class Classes:
    def __init__(self, context: SparkContext) -> None:
        self._jvm: JavaObject = context._jvm
        self._gateway = context._gateway
        sources = _sources()
        # Two versions of tensorspan may meet in one JVM, so each has a package of its own.
        self.package = f"tensorspan_{hashlib.sha256(''.join(sources).encode()).hexdigest()[:12]}"
        self._compiler = getattr(self._jvm, "org.codehaus.janino.SimpleCompiler")()
        self._compiler.setParentClassLoader(context._jsc.getClass().getClassLoader())
        self._compiler.cook(_one_unit(self.package, sources))
        self._constructors: dict[str, JavaObject] = {}
        self._sent = False

    def new(self, name: str, *arguments: object) -> JavaObject:
        """An instance. py4j can't see these classes, so this goes by reflection."""
        if name not in self._constructors:
            loaded = self._compiler.getClassLoader().loadClass(f"{self.package}.{name}")
            self._constructors[name] = loaded.getConstructors()[0]
        return self._constructors[name].newInstance(self._jvm.PythonUtils.toArray(list(arguments)))

    def send_to_executors(self, context: SparkContext) -> None:
        """Add the classes to the application as a jar, in the folder that Spark keeps for such files and deletes."""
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


def classes_of(context: SparkContext) -> Classes:
    """Raises `Declined` where the JVM doesn't allow them."""
    with _lock:
        if context not in _compiled:
            try:
                with decline_on_error("the driver's JVM can't compile its Java classes"):
                    _compiled[context] = Classes(context)
            except Declined as reason:
                _compiled[context] = str(reason)
        found = _compiled[context]
    if isinstance(found, str):
        raise Declined(found)
    return found


@contextlib.contextmanager
def decline_on_error(problem: str) -> Iterator[None]:
    """For private calls, which a platform may forbid or lack in any way. A fault of the query itself comes up again."""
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


def _one_unit(package: str, sources: list[str]) -> str:
    """Janino's simple compiler takes a single text, with all imports at its top."""
    lines = [line for source in sources for line in source.splitlines() if not line.startswith("package ")]
    imports = {line for line in lines if line.startswith("import ")}
    return "\n".join([f"package {package};", *sorted(imports), *(line for line in lines if line not in imports)])
