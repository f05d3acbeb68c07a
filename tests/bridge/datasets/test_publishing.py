"""A write that fails destroys nothing, and what is written is no more open than the umask allows."""

import contextlib
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.fs
import pytest

from tensorspan import bridge
from tensorspan.bridge._base.storage import Folder, folder_at


class RefusingServer(BaseHTTPRequestHandler):
    """It has nothing, refuses every write, and notes what is asked for."""

    def answer(self):
        self.server.asked.append(self.path)
        self.send_response(403 if self.command == "PUT" else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_PUT = do_GET = do_HEAD = do_DELETE = answer

    def log_message(self, *arguments):
        pass


@pytest.mark.skipif(not hasattr(pyarrow.fs, "AzureFileSystem"), reason="this pyarrow has no Azure")
def test_a_failed_write_on_azure_never_opens_the_file_that_it_would_replace():
    """pyarrow's Azure client empties a file as it opens it."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusingServer) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = {f"{part}_storage_authority": f"127.0.0.1:{server.server_port}" for part in ("blob", "dfs")}
        scheme = {f"{part}_storage_scheme": "http" for part in ("blob", "dfs")}
        azure = pyarrow.fs.AzureFileSystem("account", account_key="a2V5", **address, **scheme)
        with pytest.raises(bridge.DatasetError, match="can't write"):
            folder_at("lake/rows", azure).publish("manifest.json", b"new")
        server.shutdown()
    assert any("lake/rows/" in path for path in server.asked)
    assert not any("manifest.json" in path for path in server.asked)


@pytest.mark.slow
def test_ctrl_c_during_an_upload_leaves_no_empty_file(s3_server, monkeypatch):
    @contextlib.contextmanager
    def interrupted(folder, name):
        with create(folder, name) as file:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            yield file

    folder = folder_at(s3_server.uri("interrupted"))
    folder.publish("manifest.json", b"old")
    create = Folder.create
    monkeypatch.setattr(Folder, "create", interrupted)
    with pytest.raises(KeyboardInterrupt):
        folder.publish("manifest.json", b"new")
    assert folder.read("manifest.json") in (b"old", b"new")


def test_datasets_and_the_cache_follow_the_umask_and_the_default_cache_is_private(tmp_path, monkeypatch):
    for name in ("TENSORSPAN_CACHE", "LOCAL_DIRS", "SPARK_LOCAL_DIRS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    remote = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    before = os.umask(0o077)
    try:
        bridge.materialize(pa.table({"id": [1]}), "rows", filesystem=remote)
        assert bridge.open("rows", filesystem=remote, cache=tmp_path / "named")[0]["id"] == 1
        assert not [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077]
        os.umask(0o022)
        assert bridge.open("rows", filesystem=remote)[0]["id"] == 1
    finally:
        os.umask(before)
    assert (tmp_path / "tensorspan").stat().st_mode & 0o777 == 0o700
