"""Read Hadoop's settings as Spark sees them, so that a URI means the same location to tensorspan as to Spark."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementInclude, ElementTree

from ..errors import DatasetError
from ..spark import is_connect, session_setting
from .tokens import delegation_token

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

SPARK_PREFIX = "spark.hadoop."
SITE_FILES = ("core-site.xml", "hdfs-site.xml")
# This setting lists, separated by commas, the settings that the user allows tensorspan to ignore.
IGNORED = "tensorspan.ignored.settings"


class Settings:
    """Settings that need no JVM: those of Hadoop's and Spark's files, overridden by those of a Connect session."""

    def __init__(self, values: dict[str, str], session: SparkSession | None = None) -> None:
        self._values = values
        self._session = session

    def get(self, name: str) -> str | None:
        value = self._session and (
            session_setting(self._session, name) or session_setting(self._session, SPARK_PREFIX + name)
        )
        return self._expanded(value or self._values.get(name, "")) or None

    def secret(self, name: str) -> str | None:
        return self.get(name)

    def names(self, prefix: str) -> set[str]:
        """Return the names that start with `prefix`, with the prefix removed. Empty settings are included."""
        names = list(self._values)
        if self._session:
            names += [row[0].removeprefix(SPARK_PREFIX) for row in self._session.sql("SET").collect()]
        return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    def is_ignored(self, name: str) -> bool:
        return name in re.split(r"\s*,\s*", self.get(IGNORED) or "")

    def unless_ignored(self, name: str) -> str | None:
        return None if self.is_ignored(name) else self.get(name)

    def check_key_stores(self) -> None:
        """Raise `DatasetError` if a key that wasn't found may be in a key store, which only Hadoop can open."""
        name = "hadoop.security.credential.provider.path"
        if self.unless_ignored(name):
            raise DatasetError(
                unsupported_setting_message(
                    name, "Only a JVM can open a key store, so start a classic Spark session first."
                )
            )

    def delegation_token(self, uri: str) -> str | None:
        """Return a token for this user's Kerberos login at the HDFS of `uri`. Without a JVM there is none."""
        return None

    def _expanded(self, value: str) -> str:
        """Substitute references of the forms `${name}` and `${env.NAME}`."""

        def replacement(reference: re.Match[str]) -> str:
            name = reference[1]
            resolved = os.environ.get(name.removeprefix("env.")) if name.startswith("env.") else self._values.get(name)
            return resolved or reference[0]

        return re.sub(r"\$\{([^}]+)\}", replacement, value.strip())


class JvmSettings(Settings):
    """The settings in a running Spark's JVM, which include `--conf` options and Hadoop's key stores."""

    def __init__(self, jvm: Any, configuration: Any) -> None:
        self._jvm = jvm
        self._configuration = configuration

    def get(self, name: str) -> str | None:
        return self._configuration.getTrimmed(name) or None

    def secret(self, name: str) -> str | None:
        return "".join(self._configuration.getPassword(name) or ()) or None

    def names(self, prefix: str) -> set[str]:
        names = self._configuration.getPropsWithPrefix(prefix).keySet()
        # Joining the names in the JVM takes one py4j call instead of one for each name.
        return set(self._jvm.java.lang.String.join("\n", names).splitlines())

    def check_key_stores(self) -> None:
        """Do nothing, because `secret` has already searched the key stores."""

    def delegation_token(self, uri: str) -> str | None:
        return delegation_token(self._jvm, self._configuration, uri)


def unsupported_setting_message(name: str, advice: str) -> str:
    """Return the message for a setting that can't be followed. It omits the value, which may be a secret."""
    return (
        f"Hadoop's settings have {name}, which tensorspan can't follow. {advice} "
        f"If that setting doesn't matter here, name it in {SPARK_PREFIX}{IGNORED}."
    )


def hadoop_settings() -> Settings:
    """Return the settings of Spark's JVM if this process has one, and otherwise those of the config files."""
    session = _active_session()
    if session and not is_connect(session):
        from py4j.protocol import Py4JError

        with contextlib.suppress(Py4JError):  # A shared cluster may refuse these calls.
            return JvmSettings(session._jvm, session._jsparkSession.sessionState().newHadoopConf())
    # Under spark-submit, the JVM is running before any session exists.
    if session is None and "PYSPARK_GATEWAY_PORT" in os.environ:
        from pyspark import SparkContext

        SparkContext._ensure_initialized()
        jvm: Any = SparkContext._jvm
        return JvmSettings(jvm, jvm.org.apache.spark.deploy.SparkHadoopUtil.get().conf())
    return Settings(_read_site_files() | _read_spark_defaults(), session)


def _active_session() -> SparkSession | None:
    if sql := sys.modules.get("pyspark.sql"):
        with contextlib.suppress(Exception):  # `active` raises if there is no session.
            return sql.SparkSession.active()
    return None


def _read_site_files() -> dict[str, str]:
    folders = [folder for name in ("YARN_CONF_DIR", "HADOOP_CONF_DIR") if (folder := os.environ.get(name))]
    files = (Path(folder, name) for folder in folders + _spark_folders() for name in SITE_FILES)
    values: dict[str, str] = {}
    for file in filter(Path.is_file, files):
        try:
            root = ElementTree.parse(file).getroot()
            ElementInclude.include(root, _load_included, base_url=str(file))
        except SyntaxError as error:
            raise DatasetError(f"can't read Hadoop's settings in {file}: {error}. Correct that file.") from None
        values |= {entry.findtext("name", "").strip(): entry.findtext("value", "") for entry in root.iter("property")}
    return values


def _load_included(href: Any, parse: str, encoding: str | None = None) -> Any:
    """Load an included XML file. A missing one counts as empty, because Hadoop allows that."""
    path = Path(href.removeprefix("file:"))
    return ElementTree.parse(path).getroot() if path.is_file() else ElementTree.Element("configuration")


def _read_spark_defaults() -> dict[str, str]:
    files = (Path(folder, "spark-defaults.conf") for folder in _spark_folders())
    text = "\n".join(file.read_text() for file in files if file.is_file())
    return dict(re.findall(rf"^[ \t]*{re.escape(SPARK_PREFIX)}([^\s=]+)[ \t=]+(.*)", text, re.MULTILINE))


def _spark_folders() -> list[str]:
    if folder := os.environ.get("SPARK_CONF_DIR"):
        return [folder]
    home = os.environ.get("SPARK_HOME")
    return [f"{home}/conf"] if home else []
