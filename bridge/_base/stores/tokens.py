"""Delegation tokens, which let processes that have no Kerberos login use HDFS. Only a JVM can get and renew one."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

RENEW_SECONDS = 600.0  # By default, a token expires a day after its last renewal.
REUSE_SECONDS = 6 * 3600  # No token lives longer than a week, so a job gets a recent one.

_tokens: dict[tuple[str, str], tuple[str, float]] = {}  # (user, URI) to (token, time of issue)


def delegation_token(jvm: Any, configuration: Any, uri: str) -> str | None:
    """Return a token for the HDFS at `uri`, or None if it issues none. The token is renewed while the JVM runs."""
    hadoop = jvm.org.apache.hadoop
    user = hadoop.security.UserGroupInformation.getCurrentUser()
    filesystem = hadoop.fs.Path(uri).getFileSystem(configuration)
    # A YARN container has no Kerberos login, but holds the job's token, which YARN renews.
    if not user.hasKerberosCredentials():
        held = user.getCredentials().getToken(hadoop.io.Text(filesystem.getCanonicalServiceName()))
        if held:
            return str(held.encodeToUrlString())

    key = (user.getUserName(), uri)
    if key not in _tokens or time.time() - _tokens[key][1] > REUSE_SECONDS:
        token = filesystem.getDelegationToken(user.getShortUserName())
        if token is None:
            return None
        _tokens[key] = (token.encodeToUrlString(), time.time())
        last_second = token.decodeIdentifier().getMaxDate() / 1000
        threading.Thread(None, _renew, "tensorspan-token", (token, configuration, last_second), daemon=True).start()
    return _tokens[key][0]


def _renew(token: Any, configuration: Any, last_second: float) -> None:
    """Renew a token until `last_second`. Its text stays the same, so the copies in tasks and workers stay valid."""
    from py4j.protocol import Py4JError, Py4JJavaError

    with contextlib.suppress(Py4JError, ConnectionError):  # The JVM has ended.
        while time.time() < last_second:
            time.sleep(RENEW_SECONDS)
            with contextlib.suppress(Py4JJavaError):  # The name node may answer next time.
                token.renew(configuration)
