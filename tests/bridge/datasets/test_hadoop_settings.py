"""Each of Hadoop's settings for a store is followed, or refused by name."""

import pickle
import re

import pyarrow as pa
import pyarrow.fs
import pytest
from servers import LIMITED_KEYS
from support import free_port, settings, wait_for

from tensorspan import bridge
from tensorspan.bridge._base.storage import folder_at
from tensorspan.bridge._base.stores import hadoop as hadoop_module
from tensorspan.bridge._base.stores import tokens
from tensorspan.bridge._base.stores.azure import AccountSettings
from tensorspan.bridge._base.stores.gcs import check_gcs
from tensorspan.bridge._base.stores.hadoop import Settings, hadoop_settings
from tensorspan.bridge._base.stores.permissions import hadoop_umask
from tensorspan.bridge._base.stores.s3 import BucketSettings

slow = pytest.mark.slow

ROWS = pa.table({"id": [3, 4]})
KEYS = {"fs.s3a.access.key": "hadoops", "fs.s3a.secret.key": "a-secret"}
ROLE = {
    "fs.s3a.aws.credentials.provider": "org.apache.hadoop.fs.s3a.auth.AssumedRoleCredentialProvider",
    "fs.s3a.assumed.role.arn": "arn:aws:iam::123456789012:role/trainer",
}
ACCOUNT = "account.dfs.core.windows.net"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Writes core-site.xml for a process without Spark. Unless it says otherwise, S3 is a closed port of loopback."""

    def write(values):
        values = {"fs.s3a.endpoint": f"http://127.0.0.1:{free_port()}"} | values
        entries = "".join(f"<property><name>{name}</name><value>{x}</value></property>" for name, x in values.items())
        (tmp_path / "included.xml").write_text(f"<configuration>{entries}</configuration>")

    include = '<xi:include xmlns:xi="http://www.w3.org/2001/XInclude" href="included.xml"/>'
    (tmp_path / "core-site.xml").write_text(f"<configuration>{include}</configuration>")
    monkeypatch.setenv("HADOOP_CONF_DIR", str(tmp_path))
    monkeypatch.setenv("TENSORSPAN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hadoop_module, "_active_session", lambda: None)  # another test may have started one
    return write


def options_of(filesystem):
    """Those that an executor gets."""
    return pickle.loads(pickle.dumps(filesystem)).__reduce__()[1][0]


@pytest.mark.parametrize(
    ("uri", "name", "value", "others"),
    [
        ("s3a://bucket/x", "fs.s3a.bucket.bucket.accesspoint.arn", "arn:aws:s3:eu-west-1:1:accesspoint/ours", {}),
        ("s3a://bucket/x", "fs.s3a.encryption.algorithm", "SSE-C", {"fs.s3a.encryption.key": "a-secret"}),
        ("s3a://bucket/x", "fs.s3a.encryption.algorithm", "CSE-KMS", {}),
        ("s3a://bucket/x", "fs.s3a.assumed.role.policy", "{}", ROLE),
        ("s3a://bucket/x", "fs.s3a.access.key", "hadoops", ROLE | KEYS),
        ("s3a://bucket/x", "fs.s3a.aws.credentials.provider", "com.example.VaultProvider", KEYS),
        ("s3a://bucket/x", "fs.s3a.impl", "com.example.CachingFileSystem", {}),
        ("s3a://bucket/x", "fs.s3a.of.a.later.release", "a-secret", {}),
        ("s3a://bucket/x", "hadoop.security.credential.provider.path", "jceks://file/keys.jceks", {}),
        ("gs://bucket/x", "fs.gs.encryption.key", "a-secret", {}),
        ("gs://bucket/x", "fs.gs.auth.impersonation.service.account", "trainer", {}),
        (f"abfss://lake@{ACCOUNT}/x", f"fs.azure.encryption.encoded.client-provided-key.{ACCOUNT}", "a-secret", {}),
        (f"abfss://lake@{ACCOUNT}/x", "fs.azure.account.auth.type", "Custom", {}),
        ("hdfs://127.0.0.1/x", "dfs.encrypt.data.transfer", "true", {}),
        ("hdfs://127.0.0.1/x", "fs.hdfs.impl", "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme", {}),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name_until_the_user_waives_it(site, uri, name, value, others):
    site(others | {name: value})
    with pytest.raises(bridge.DatasetError, match=f"have {re.escape(name)}, ") as refused:
        folder_at(uri)
    assert "a-secret" not in str(refused.value)
    site(others | {name: value, "tensorspan.ignored.settings": f"another, {name}"})
    waived = hadoop_settings()  # no cloud's client is made, as it might look for a login
    assert check_gcs(waived) == ""
    assert AccountSettings(waived, ACCOUNT).check() == BucketSettings(waived, "bucket").check() == ""
    assert BucketSettings(waived, "bucket").options()["scheme"] == "http"
    assert folder_at("hdfs://127.0.0.1/x").root == "/x"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fs.s3a.encryption.algorithm", "SSE-KMS"),
        ("fs.s3a.bucket.bucket.server-side-encryption-algorithm", "AES256"),
        ("fs.s3a.create.storage.class", "glacier"),
    ],
)
def test_a_setting_for_uploads_refuses_only_writing(site, name, value):
    site(KEYS | {name: value})
    folder = folder_at("s3a://bucket/run").child("data")
    for write in (lambda: folder.make(""), lambda: folder.publish("file", b"rows")):
        with pytest.raises(bridge.DatasetError, match=f"can't write to s3a://bucket/run/data.*{name}"):
            write()


def test_encryption_that_aws_does_anyway_or_that_a_bucket_turns_off_is_no_obstacle():
    assert BucketSettings(Settings({"fs.s3a.encryption.algorithm": "AES256"}), "logs").check() == ""
    values = {"fs.s3a.encryption.algorithm": "SSE-KMS", "fs.s3a.bucket.open.encryption.algorithm": ""}
    assert BucketSettings(Settings(values), "open").check() == ""
    assert "fs.s3a.encryption.algorithm" in BucketSettings(Settings(values), "closed").check()


def test_sparks_own_defaults_are_all_allowed_and_a_sessions_settings_are_seen(session, monkeypatch):
    monkeypatch.setattr(hadoop_module, "_active_session", lambda: session)  # two are running
    assert BucketSettings(hadoop_settings(), "bucket").check() == ""
    assert AccountSettings(hadoop_settings(), ACCOUNT).check() == check_gcs(hadoop_settings()) == ""
    with settings(session, fs_s3a_bucket_bucket_accesspoint_arn="arn"), pytest.raises(OSError, match="alias"):
        BucketSettings(hadoop_settings(), "bucket").check()


@pytest.mark.parametrize(
    ("endpoint", "region"),
    [
        ("s3.eu-west-1.amazonaws.com", "eu-west-1"),
        ("https://s3-ap-southeast-2.amazonaws.com/", "ap-southeast-2"),
        ("s3-fips.dualstack.us-gov-west-1.amazonaws.com", "us-gov-west-1"),
        ("https://bucket.vpce-0a1b-c2d3.s3.us-west-2.vpce.amazonaws.com", "us-west-2"),
        ("s3.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        ("s3.example.com", None),
    ],
)
def test_the_region_comes_from_the_endpoint_unless_it_is_set(endpoint, region):
    values = {"fs.s3a.endpoint": endpoint}
    assert BucketSettings(Settings(values), "logs").options().get("region") == region
    assert BucketSettings(Settings(values | {"fs.s3a.endpoint.region": "own"}), "logs").options()["region"] == "own"


def test_a_role_has_its_session_name_and_external_id_and_the_keys_of_the_environment():
    more = {"fs.s3a.assumed.role.session.name": "nightly", "fs.s3a.assumed.role.external.id": "7"}
    from_the_environment = {"fs.s3a.access.key": "test", "fs.s3a.secret.key": "test"}  # Spark copies them
    options = BucketSettings(Settings(ROLE | more | from_the_environment), "logs").options()
    assert options == {"role_arn": ROLE["fs.s3a.assumed.role.arn"], "session_name": "nightly", "external_id": "7"}


def test_the_default_acl_reaches_executors(site):
    site(KEYS | {"fs.s3a.acl.default": "BucketOwnerFullControl"})
    assert options_of(folder_at("s3a://bucket/x").fs)["default_metadata"]["ACL"] == b"bucket-owner-full-control"


@pytest.mark.skipif(not hasattr(pyarrow.fs, "AzureFileSystem"), reason="this pyarrow has no Azure")
def test_an_azure_uri_names_its_cloud(site):
    host = "account.dfs.core.chinacloudapi.cn"
    site({f"fs.azure.account.key.{host}": "a2V5", f"fs.azure.account.auth.type.{ACCOUNT}": "Custom"})
    folder = folder_at(f"abfss://lake@{host}/runs//old/../first")
    options = options_of(folder.fs)
    assert (folder.root, options["account_name"], options["account_key"]) == ("lake/runs/first", "account", "a2V5")
    assert options["blob_storage_authority"] == ".blob.core.chinacloudapi.cn"
    assert options["dfs_storage_authority"] == ".dfs.core.chinacloudapi.cn"


def test_an_azure_client_secret_goes_only_to_the_login_host_that_hadoop_names(monkeypatch):
    values = {
        "fs.azure.account.auth.type": "OAuth",
        "fs.azure.account.oauth.provider.type": "org.apache.hadoop.fs.azurebfs.oauth2.ClientCredsTokenProvider",
        "fs.azure.account.oauth2.client.endpoint": "https://login.chinacloudapi.cn/tenant/oauth2/token",
        f"fs.azure.account.oauth2.client.id.{ACCOUNT}": "client",
        f"fs.azure.account.oauth2.client.secret.{ACCOUNT}": "secret",
    }
    account = AccountSettings(Settings(values), ACCOUNT)
    monkeypatch.delenv("AZURE_AUTHORITY_HOST", raising=False)
    with pytest.raises(bridge.DatasetError, match="AZURE_AUTHORITY_HOST"):
        account.options()
    monkeypatch.setenv("AZURE_AUTHORITY_HOST", "https://login.chinacloudapi.cn/")
    assert (
        account.options().items() >= {"tenant_id": "tenant", "client_id": "client", "client_secret": "secret"}.items()
    )


def test_a_umask_means_what_it_does_to_hadoop(spark):
    for text in ("022", "077", "0027", "u=rwx,g=rx,o=", "a=rx,u+w", "u=rwx,g=rwx,o=rx,g-w"):
        configuration = spark._jvm.org.apache.hadoop.conf.Configuration(False)
        configuration.set("fs.permissions.umask-mode", text)
        expected = spark._jvm.org.apache.hadoop.fs.permission.FsPermission.getUMask(configuration).toShort()
        assert hadoop_umask(Settings({"fs.permissions.umask-mode": text})) == expected, text


@slow
def test_a_store_is_addressed_by_virtual_host_unless_hadoop_asks_for_paths(site, s3_server, relay):
    keys = {"fs.s3a.access.key": "test", "fs.s3a.secret.key": "test"}
    for is_path_style, start in (("false", "/hosts/"), ("true", "/bucket/hosts/")):
        site(keys | {"fs.s3a.endpoint": f"http://localhost:{relay.port}", "fs.s3a.path.style.access": is_path_style})
        relay.requests.clear()
        folder_at("s3a://bucket/hosts").publish("style", is_path_style.encode())
        assert folder_at(s3_server.uri("hosts")).read("style") == is_path_style.encode()
        assert relay.requests and all(target.startswith(start) for _, target in relay.requests)


@slow
def test_keys_that_reach_only_what_is_below_a_folder_can_write_and_overwrite_it(site, s3_server):
    key, secret = LIMITED_KEYS
    site(
        {"fs.s3a.endpoint": f"http://127.0.0.1:{s3_server.port}", "fs.s3a.access.key": key, "fs.s3a.secret.key": secret}
    )
    folder = folder_at("s3a://bucket/limited/run")
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        folder.fs.get_file_info(folder.root)
    assert not folder.exists()
    bridge.materialize(pa.table({"id": [1]}), folder.shown)
    assert bridge.materialize(ROWS, folder.shown, overwrite=True)[:]["id"].tolist() == [3, 4]
    assert len(list(folder.files())) == 2
    with pytest.raises(bridge.DatasetError, match="ACCESS_DENIED"):
        folder_at("s3a://bucket/limited/other").exists()
    folder.discard("", folder=True)
    assert not list(folder.files())


@slow
@pytest.mark.extended
def test_files_on_hdfs_get_the_modes_that_hadoop_gives_its_own(spark, hadoop):
    home = hadoop.settings["fs.defaultFS"]
    changes = {"dfs.namenode.http-address": hadoop.settings["dfs.namenode.http-address"]}
    with settings(spark, **changes, **{"fs.permissions.umask-mode": "077"}):
        bridge.materialize(spark.range(0, 4, 1, 2), f"{home}/closed/rows")
    path_class = spark._jvm.org.apache.hadoop.fs.Path
    filesystem = path_class(home).getFileSystem(spark._jsc.hadoopConfiguration())
    modes = {str(filesystem.getFileStatus(path_class("/closed")).getPermission().toString())}
    for pattern in ("/closed/*", "/closed/*/*", "/closed/*/*/*"):
        modes |= {status.getPermission().toString() for status in filesystem.globStatus(path_class(pattern))}
    assert modes == {"rwx------", "rw-------"}


@slow
@pytest.mark.extended
def test_a_delegation_token_is_renewed_while_the_jvm_runs(spark, hadoop, monkeypatch):
    """The mini cluster issues tokens without Kerberos. Its log of edits has a token's name once for each renewal."""
    monkeypatch.setattr(tokens, "RENEW_SECONDS", 0.1)
    home = hadoop.settings["fs.defaultFS"] + "/"
    text = hadoop_settings().delegation_token(home)
    assert hadoop_settings().delegation_token(home) == text
    token = spark._jvm.org.apache.hadoop.security.token.Token()
    token.decodeFromUrlString(text)
    edits = next(hadoop.conf.parent.glob("hdfs/name*/current/edits_inprogress_*"))
    wait_for(lambda: edits.read_bytes().count(bytes(token.getIdentifier())) > 3, "renewals")
