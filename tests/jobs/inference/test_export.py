import json
import re
import runpy
import subprocess

import numpy as np
import pytest
from clicks import click_table
from servers import bare_python
from support import TESTS

from tensorspan import bridge, jobs
from tensorspan.jobs._cli import main

SERVE = """
import importlib.util, pathlib, runpy, jax, numpy as np
assert not any(map(importlib.util.find_spec, ["tensorspan", "equinox", "pyarrow"]))
model = jax.export.deserialize(bytearray(pathlib.Path("served/model.jax").read_bytes()))
assert model.platforms == ("cpu", "cuda", "tpu")
for index in range(3):
    np.save(f"out{index}.npy", model.call(dict(np.load("served/weights.npz")), dict(np.load(f"in{index}.npz"))))
predict = runpy.run_path("served/load.py")["load"]()
assert np.array_equal(predict(dict(np.load("in0.npz"))), np.load("out0.npy"))
"""
JAX_ALONE = ("jax", "numpy", "scipy", "ml_dtypes", "opt_einsum", "flatbuffers")


def test_a_process_with_only_jax_gives_the_runs_predictions(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("logging.disable", lambda: None)
    assert main(["export", str(trained / "run"), "--out", str(tmp_path / "served")]) == 0
    transform, table = bridge.features.load(tmp_path / "served" / "features"), click_table()
    sources = [table[:100], table.to_pylist()[3], table.to_pylist()[3] | {"tags": None, "shares": None}]
    for index, source in enumerate(sources):
        np.savez(tmp_path / f"in{index}.npz", **transform.apply(source))
    python = bare_python(tmp_path / "python", lambda name: name.startswith(JAX_ALONE))
    subprocess.run([python, "-I", "-c", SERVE], cwd=tmp_path, check=True)
    run = jobs.load(trained / "run")
    for index, source in enumerate(sources):
        expected = run.predict(source)
        np.testing.assert_allclose(np.load(tmp_path / f"out{index}.npy"), expected, rtol=1e-5)
    schema = json.loads((tmp_path / "served" / "schema.json").read_text())
    assert schema["inputs"].keys() == transform.apply(table).keys() and schema["classes"]["positive"] == "yes"
    assert schema["inputs"]["tags"] == {"dtype": "int32", "shape": ["batch", "width0"]}
    with pytest.raises(jobs.JobError, match="nothing is overwritten"):
        run.export(tmp_path / "served")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "combiner"),
    [
        ("din", "attention"),
        pytest.param("two_tower", "bigru", marks=pytest.mark.extended),
        pytest.param("lr", "sum", marks=pytest.mark.extended),
        pytest.param("dcnv2", "gru", marks=pytest.mark.extended),
        pytest.param("xdeepfm", "lstm", marks=pytest.mark.extended),
        pytest.param("finalmlp", "rnn", marks=pytest.mark.extended),
    ],
)
def test_every_kind_of_model_exports_for_any_batch_and_width(spark, tmp_path, model, combiner):
    import jax

    frame = spark.sql(
        "SELECT id % 7 AS item, id / 9 AS x, sequence(0, id % 4) AS past, id % 3 = 0 AS y FROM range(300)"
    )
    past = {"kind": "vocabulary", "shared": "item", "combiner": combiner, "sequence": True}
    config = {
        "data": {"label": "y"},
        "features": {"item": {"kind": "vocabulary"}, "past": past},
        "train": {"epochs": 1},
    }
    config["model"] = {"name": model} | (
        {"item": ["item"], "batch_norm": True} if model in ("finalmlp", "two_tower") else {}
    )
    run = jobs.train(frame, tmp_path / "run", config)
    run.export(tmp_path / "served")
    served = jax.export.deserialize(bytearray((tmp_path / "served" / "model.jax").read_bytes()))
    for rows in ({"item": [1, 99], "x": [0.5, None], "past": [[1, 2, 3, 1, 0], []]}, [{"item": 1, "x": 2, "past": []}]):
        found = served.call(dict(np.load(tmp_path / "served" / "weights.npz")), run.transform.apply(rows))
        np.testing.assert_allclose(found, run.predict(rows), rtol=1e-4, atol=1e-5)


def test_an_export_of_format_1_opens():
    import jax

    stored = TESTS / "fixtures" / "export-1"
    inputs = bridge.features.load(stored / "features").apply({"city": "oslo", "price": 0.1, "tags": "a|b"})
    model = jax.export.deserialize(bytearray((stored / "model.jax").read_bytes()))
    assert model.call(dict(np.load(stored / "weights.npz")), inputs)[0] == pytest.approx(0.3581358, rel=1e-5)


def test_an_export_that_jax_refuses_says_how_to_renew_it(trained, tmp_path):
    import jax

    jobs.load(trained / "run").export(tmp_path / "served")
    program = tmp_path / "served" / "model.jax"
    of_a_later_jax, count = re.subn(rb"dot_general_v\d", b"dot_general_v9", program.read_bytes())
    assert count == 1
    program.write_bytes(of_a_later_jax)
    load = runpy.run_path(str(tmp_path / "served" / "load.py"))["load"]
    with pytest.raises(RuntimeError, match=f"which JAX {jax.__version__} wrote.*`tensorspan export` on the run renews"):
        load()
