"""Delegation tokens, which let processes that have no Kerberos login use HDFS. Only a JVM can get and renew one."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

RENEW_SECONDS = 600.0  # by default, a token lapses a day after its last renewal
REUSE_SECONDS = 6 * 3600  # no token outlives its first week, so a job gets a young one

_tokens: dict[tuple[str, str], tuple[str, float]] = {}  # by user and URI: the token, and when it was issued


def delegation_token(jvm: Any, configuration: Any, uri: str) -> str | None:
    """A token for the HDFS at `uri`, which is renewed for as long as the JVM runs."""
    hadoop = jvm.org.apache.hadoop
    user = hadoop.security.UserGroupInformation.getCurrentUser()
    filesystem = hadoop.fs.Path(uri).getFileSystem(configuration)
    if not user.hasKerberosCredentials():  # as in a container of YARN, which renews the job's token itself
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
    """A renewed token keeps its text, so the copies that tasks and workers hold stay valid."""
    from py4j.protocol import Py4JError, Py4JJavaError

    with contextlib.suppress(Py4JError, ConnectionError):  # the JVM has ended
        while time.time() < last_second:
            time.sleep(RENEW_SECONDS)
            with contextlib.suppress(Py4JJavaError):  # the name node may answer in the next round
                token.renew(configuration)
