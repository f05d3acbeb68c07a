"""`portable`, which is the default: one hash on every x86-64 processor with AVX2.

To train on another processor, name it: TENSORSPAN_TEST_EMULATOR="qemu-x86_64 -cpu Haswell".
"""

import os
import shlex
import sys

import jaxlib
import pytest
from support import TESTS, run_python

from tensorspan import jobs, models
from tensorspan.jobs._base.console import Console
from tensorspan.jobs._config.settings import Train
from tensorspan.jobs._training.hardware import PORTABLE, check_portable
from tensorspan.models._step.portable import LEAST_JAXLIB, is_portable_by_default
from tensorspan.models.internal import described_processor

pytestmark = pytest.mark.skipif(
    "avx2" not in described_processor().split() or jaxlib.version.__version_info__ < LEAST_JAXLIB,
    reason="needs Linux on x86-64 with AVX2, and a jaxlib that is portable",
)

# By jaxlib's version. A change of the step or of the features may move a hash: see it on an emulator, too.
PINNED = {"0.10.2": "cd01872e951b08bcc5b6f0e4a072f5d7a0e9ccd510548f8b0ba44934b4890c4a"}

ROWS = """
    SELECT pmod(hash(id), 300) AS user_id, string(id % 17) AS city, pmod(hash(id, 1), 100000) AS spent,
           id % 97 / 7 AS price, array(string(id % 5), string(id % 11)) AS tags, id % 17 + id % 5 > 11 AS clicked
    FROM range(3000)
"""
CONFIG = {
    "data": {"label": "clicked"},
    "features": {"spent": {"kind": "numeric", "scale": "log"}},
    "model": {"hidden": [96, 32], "dropout": 0.1, "batch_norm": True},
    "optimizer": {"clip_norm": 0.1, "anneal": False},
    "train": {"epochs": 2, "batch_size": 512, "lanes": 2},
}


@pytest.mark.slow
def test_a_whole_job_has_the_pinned_hash_on_one_core_and_on_all(spark, tmp_path):
    on_all_cores = jobs.train(spark.sql(ROWS), tmp_path / "all", CONFIG).metrics["weights_sha256"]
    code = f"""
        from tensorspan import jobs
        run = jobs.train({str(tmp_path / "all" / "data")!r}, {str(tmp_path / "one")!r}, {CONFIG})
        print(run.metrics["weights_sha256"])
    """
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    emulator = shlex.split(os.environ.get("TENSORSPAN_TEST_EMULATOR", ""))
    # On QEMU 7.2, and not on a real processor, NumPy's argsort for AVX2 leaves some arrays unsorted.
    plain_numpy = {"NPY_DISABLE_CPU_FEATURES": "X86_V3"} if emulator else {}
    assert run_python(code, *one_core, *emulator, JAX_PLATFORMS="cpu", **plain_numpy).stdout.split() == [on_all_cores]
    assert on_all_cores == PINNED.get(jaxlib.__version__), "For a new jaxlib, add its hash to PINNED."


def test_a_job_after_recommend_is_portable_and_has_the_bits_of_this_process(tmp_path):
    data = TESTS / "fixtures" / "run-1" / "data"
    config = {"train": {"epochs": 1}}
    code = f"""
        import warnings
        from tensorspan import jobs
        jobs.load({str(TESTS / "fixtures" / "events-1")!r}).recommend({{"user": [3]}}, k=1)
        warnings.filterwarnings("error", ".*last bits")
        print(jobs.train({str(data)!r}, {str(tmp_path / "later")!r}, {config}).metrics["weights_sha256"])
    """
    here = jobs.train(data, tmp_path / "here", {"train": {"epochs": 1, "portable": True}})
    assert run_python(code, PJRT_NPROC="2").stdout.split() == [here.metrics["weights_sha256"]]
    assert PORTABLE in (tmp_path / "later" / "started.json").read_text()


def test_the_import_keeps_other_flags_and_a_root_is_then_exact():
    code = """
        import jax, numpy as np
        from tensorspan import models
        x = np.linspace(1, 9, 1000, dtype="float32")
        print(jax.device_count("cpu"), np.array_equal(jax.lax.rsqrt(x), 1 / np.sqrt(x)))
        models.configure(portable=True)
    """
    assert run_python(code, XLA_FLAGS="--xla_force_host_platform_device_count=3").stdout == "3 True\n"


def test_false_undoes_the_default_and_true_then_comes_too_late():
    code = """
        import os, jax, pytest
        from tensorspan import models
        models.configure(portable=False)
        models.configure()
        print(os.environ["XLA_FLAGS"], os.environ.get("ONEDNN_MAX_CPU_ISA"), jax.device_count("cpu"))
        with pytest.raises(RuntimeError, match="portable comes too late"):
            models.configure(portable=True)
    """
    flag = "--xla_force_host_platform_device_count=3"
    assert run_python(code, XLA_FLAGS=flag).stdout == f"{flag} None 3\n"


@pytest.mark.parametrize(
    ("variables", "module", "expected"),
    [
        ({}, None, True),
        ({}, "jax_plugins/xla_cuda13.py", True),
        ({}, "jax_plugins/another_device.py", False),
        ({}, "libtpu/__init__.py", False),
        ({"JAX_PLATFORMS": "cpu"}, "libtpu/__init__.py", True),
        ({"XLA_FLAGS": "--xla_cpu_max_isa=AVX512"}, None, False),
        ({"XLA_FLAGS": "flags.txt"}, None, False),
        ({"ONEDNN_MAX_CPU_ISA": "ALL"}, None, False),
    ],
)
def test_auto_yields_to_the_users_flags_and_to_other_builds_of_xla(monkeypatch, tmp_path, variables, module, expected):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if module:
        (tmp_path / module).parent.mkdir()
        (tmp_path / module).touch()
    monkeypatch.delitem(sys.modules, "jax_plugins", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert is_portable_by_default() == expected


def test_a_processor_without_avx2_is_refused_only_if_portable_was_asked_for(monkeypatch):
    monkeypatch.setattr("tensorspan.models._step.portable.described_processor", lambda: "flags : sse4_2 avx")
    with pytest.raises(RuntimeError, match="portable needs Linux on an x86-64 processor with AVX2"):
        models.configure(portable=True)
    assert not is_portable_by_default()
    check_portable(Train(), {"device": "CPU (Neoverse)"}, Console(False))  # a warning would be an error here


def test_an_accelerator_is_refused_only_if_portable_was_asked_for():
    check_portable(Train(device="gpu"), {"device": "NVIDIA H100"}, Console(False))
    with pytest.raises(jobs.JobError, match='portable is for CPUs, and device is "gpu"'):
        Train(portable=True, device="gpu")
    with pytest.raises(jobs.JobError, match=r'JAX chose NVIDIA H100\. Set device = "cpu"'):
        check_portable(Train(portable=True), {"device": "NVIDIA H100"}, Console(False))


@pytest.mark.parametrize(
    ("portable", "device", "message"),
    [(False, PORTABLE, "portable = false comes too late"), ("auto", "CPU (Xeon)", "Import tensorspan.models before")],
)
def test_a_job_whose_process_started_otherwise_is_told(portable, device, message):
    with pytest.warns(UserWarning, match=message):
        check_portable(Train(portable=portable), {"device": device}, Console(False))
