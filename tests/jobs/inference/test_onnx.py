"""ONNX exports give what `predict` gives."""

import datetime
import json
import os
import re
import runpy
import subprocess
import unicodedata
from pathlib import Path

import jax
import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet
import pytest
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from outcomes import outcome_table
from servers import bare_python
from support import TESTS, TOOLS

from tensorspan import bridge, jobs, models
from tensorspan.bridge._base import onnx_graph
from tensorspan.bridge._base.onnx_graph import Graph
from tensorspan.bridge.features._onnx.search import boundaries_reached
from tensorspan.jobs._export import onnx_format
from tensorspan.jobs._export.jaxpr import Translator
from tensorspan.jobs._export.load_onnx import to_inputs

WORDS = ["oslo", "köln", "Việt Nam", "서울", "it's", "a b", "हिन्दी", "007", "\u212b"]
BIG_IDS = [2**60 + 1, 2**60 + 2, 5]
FRACTIONS = [0.1, 0.3, 2.7, -1e-3]
UTC = datetime.timezone.utc
SPARSE_SIZE = 300
CONFIG = {
    "data": {"label": "y", "missing": ["N/A", "fehlt ü", "-999"]},
    "features": {
        "tags": {"kind": "vocabulary", "delimiter": "|", "weights": "shares", "combiner": "sqrtn"},
        "last tags": {"kind": "vocabulary", "column": "tags", "delimiter": "|", "length": 2, "sequence": True},
        "known": {"kind": "vocabulary", "column": "past", "known_only": True, "length": 3, "combiner": "bigru"},
        "all": {"kind": "vocabulary", "column": "past"},
        "hot": {"kind": "identity", "column": "count", "buckets": 6, "indicator": True},
        "raw": {"kind": "numeric", "column": "count", "scale": "raw", "default": 2},
        "day": {"kind": "vocabulary", "column": "born", "part": "day", "dim": 3},
        "year": {"kind": "numeric", "column": "born", "part": "year"},
        "days": {"kind": "piecewise", "column": "born", "part": "days"},
        "birthday": {"kind": "vocabulary", "column": "born"},
        "sizes": {"kind": "bucketized", "boundaries": [0.1, 0.7], "weights": "masses", "combiner": "sum"},
    },
    "model": {"embedding_dim": 4, "hidden": [8], "embedding_scale": 0.3},
    "train": {"epochs": 1},
}


def wide_table(rows=1200):
    """A synthetic table with every type of column that a job infers features for."""
    rng = np.random.default_rng(0)

    def drawn(values):
        return [values[index] for index in rng.integers(len(values), size=rows)]

    sparse = np.zeros((rows, SPARSE_SIZE))
    sparse[np.arange(rows), rng.integers(SPARSE_SIZE, size=rows)] = rng.uniform(1, 9, rows)
    return pa.table(
        {
            "city": drawn([*WORDS, None]),
            "user_id": drawn(BIG_IDS),
            "shop_id": drawn([1, 2, 30, None]),
            "is_new": drawn([True, False, None]),
            "rate": drawn([*FRACTIONS, None]),
            "rate32": pa.array(drawn(FRACTIONS), pa.float32()),
            "price": rng.lognormal(0, 3, rows),
            "age": rng.normal(40, 9, rows),
            "count": rng.integers(8, size=rows),
            "at": pa.array(rng.integers(1.6e9, 1.7e9, rows) * 10**6, pa.timestamp("us", "UTC")),
            "born": pa.array(rng.integers(-20, 20, rows, np.int32) * 400, pa.date32()),
            "words": drawn([WORDS[:3], WORDS[3:], [], ["", None]]),
            "past": drawn([[1, 2, 3], [4], []]),
            "look": list(rng.normal(size=(rows, 3))),
            "terms": list(sparse),
            "tags": drawn(["oslo|köln", "서울|it's"]),
            "shares": drawn(["1|2", "0.5|1"]),
            "sizes": drawn([[0.1, 0.5], [0.7, 0.0]]),
            "masses": drawn([[1.0, 2.0]]),
            "y": rng.random(rows) < 0.5,
        }
    )


@pytest.fixture(scope="module")
def exported(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    pyarrow.parquet.write_table(wide_table(), folder / "rows.parquet")
    run = jobs.train(folder / "rows.parquet", folder / "run", CONFIG)
    run.export(folder / "served", format="onnx")
    return run, folder / "served", loaded(folder / "served")


def loaded(folder):
    return runpy.run_path(str(folder / "load.py"))["load"]()


def nullable(values):
    return st.one_of(st.none(), values, values)


@st.composite
def texts(draw):
    """Known and unknown text, as other programs spell it: decomposed, padded, and with a word processor's marks."""
    odd = ["n/a", "FEHLT Ü", "Vie\u0302\u0323t Nam", "Viê\u0323t Nam", "A\u030a", "", "\t", "x\ny "]
    text = draw(
        st.sampled_from(WORDS + odd)
        | st.text(st.characters(exclude_categories=["Cs", "Cn"], exclude_characters="|"), max_size=3)
    )
    text = draw(
        st.sampled_from([text, unicodedata.normalize("NFD", text), text.replace("'", "\u2019").replace(" ", "\xa0")])
    )
    padding = st.sampled_from(["", "", " ", " \t", "\xa0"])
    return draw(padding) + text + draw(padding)


ROUNDED = [float(np.float32(value)) for value in FRACTIONS] + [0.1 + 0.2, 0.7, 0.1000001]
NUMBERS = (
    st.sampled_from([*FRACTIONS, *ROUNDED, -999.0, -0.0, 1e-18, 1e300, -1e15]) | st.floats(-100, 100) | st.floats()
)
INTEGERS = st.integers(-2, 9) | st.sampled_from([30, -999, 10**12])


@st.composite
def records(draw):
    tags = draw(st.lists(st.sampled_from([*WORDS, " ko\u0308ln ", "new"]), max_size=4))
    shares = [draw(st.sampled_from(["1", " 2.5", "nan"])) for _ in tags]
    sizes = draw(st.lists(nullable(NUMBERS), max_size=3))
    terms = [0.0] * SPARSE_SIZE
    for index in draw(st.lists(st.integers(0, SPARSE_SIZE - 1), max_size=3)):
        terms[index] = draw(nullable(st.floats(-50, 50)))
    known_days = st.integers(-20, 20).map(lambda step: datetime.date(1970, 1, 1) + datetime.timedelta(400 * step))
    columns = {
        "city": texts(),
        "user_id": st.sampled_from([*BIG_IDS, 2**60, -999]),
        "is_new": st.booleans(),
        "at": st.datetimes(datetime.datetime(1800, 1, 1), datetime.datetime(2200, 1, 1), timezones=st.just(UTC)),
        "born": st.dates() | known_days,
        "words": st.lists(nullable(texts()), max_size=4),
        "past": st.lists(nullable(INTEGERS), max_size=6),
        "look": st.lists(nullable(NUMBERS), min_size=3, max_size=3) | st.just([]),
        "terms": st.just(terms),
    }
    columns |= dict.fromkeys(("shop_id", "count"), INTEGERS) | dict.fromkeys(
        ("rate", "rate32", "price", "age"), NUMBERS
    )
    record = {name: draw(nullable(values)) for name, values in columns.items()}
    record |= {"tags": draw(st.sampled_from(["|", "||", "| |"])).join(tags), "shares": "|".join(shares)}
    return record | {"sizes": sizes, "masses": [draw(nullable(st.floats(-9, 9))) for _ in sizes]}


def test_the_run_has_every_kind_of_feature_that_a_job_infers(exported):
    run, folder, _ = exported
    assert set(run.transform.columns) == set(wide_table(1).column_names) - {"y"}
    assert run.transform.features["price"].scale == "log" and "terms_weights" in run.transform.spec
    onnx.checker.check_model(folder / "model.onnx")
    inputs = json.loads((folder / "schema.json").read_text())["inputs"]
    assert (inputs["city"]["missing"], inputs["age"]["missing"], inputs["user_id"]["dtype"]) == ("", "NaN", "string")
    assert inputs["look"]["shape"] == ["batch", 3] and "UTC" in inputs["at"]["meaning"]


@settings(max_examples=120)
@given(st.lists(records(), min_size=1, max_size=4))
def test_onnx_runtime_gives_the_runs_predictions(exported, rows):
    run, _, predict = exported
    np.testing.assert_allclose(predict(rows)["prediction"], run.predict(rows), atol=1e-5, rtol=0)


@settings(max_examples=60)
@given(st.lists(records(), min_size=1, max_size=3))
def test_a_few_records_get_the_features_of_a_table(exported, rows):
    """Records take the planned way through the transform, and an Arrow table the one that executors take."""
    transform = exported[0].transform
    expected = transform.apply(pa.Table.from_pylist(rows))
    found = transform.apply(rows)
    assert list(found) == list(expected)
    for key, array in expected.items():
        np.testing.assert_array_equal(found[key], array, strict=True, err_msg=key)


def test_records_of_known_values_get_the_features_of_a_table(exported):
    transform = exported[0].transform
    rows = wide_table(40).drop(["user_id"]).append_column("user_id", [[5] * 40])
    rows = rows.filter(pa.compute.field("city") != WORDS[-1])
    assert transform._local._plans.known_values.look_up(rows.to_pylist()).keys() >= {"city", "rate", "is_new"}
    found = transform.apply(rows.to_pylist())
    for key, array in transform.apply(rows).items():
        np.testing.assert_array_equal(found[key], array, strict=True, err_msg=key)
    assert transform.apply(rows.to_pylist()[0] | {"shop_id": True})["shop_id"].tolist() == [2]  # not that of 1


def test_the_loader_refuses_what_it_would_misread(exported):
    run, _, predict = exported
    (record,) = run.transform._example_records(1, 0)
    wrong = {
        "city": 7,
        "age": "old",
        "user_id": 2.0**60,
        "at": datetime.datetime(2024, 1, 1),
        "look": [1],
        "words": "a",
    }
    for name, value in wrong.items():
        with pytest.raises(ValueError, match=f"column '{name}' can't be read: it h"):
            predict(record | {name: value})
    with pytest.raises(ValueError, match="no column"):
        predict({})


def test_several_labels_come_with_their_classes(several, tmp_path):
    run = jobs.load(several / "run")
    run.export(tmp_path / "served", format="onnx")
    rows = outcome_table(50, seed=2).to_pylist()
    found, expected = loaded(tmp_path / "served")(rows), run.predict(rows)
    assert list(found) == list(expected)
    assert found.pop("prediction_size").tolist() == expected["prediction_size"].tolist()
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-5, atol=1e-5)
    assert json.loads((tmp_path / "served" / "schema.json").read_text())["classes"] == run.classes
    assert loaded(tmp_path / "served")([])["probability_size"].shape == (0, 4)


def test_a_run_on_events_scores_an_item_after_a_history(on_events, tmp_path):
    run = jobs.load(on_events / "run")
    run.export(tmp_path / "served", format="onnx")
    rows = run.transform._example_records(20, 0.2)
    np.testing.assert_allclose(loaded(tmp_path / "served")(rows)["prediction"], run.predict(rows), rtol=1e-5, atol=1e-5)


def session_of(graph, result, path):
    graph.save(path, {"result": (result, None)})
    return onnxruntime.InferenceSession(path)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_every_built_in_model_translates_for_any_batch_and_width(name, tmp_path):
    combiners = ["bigru", "lstm", "birnn", "mean"]
    bags = [*zoo.BAGS[:2], models.Bag("clicks", combiners[zoo.NAMES.index(name) % 4])]
    options = {} if name in ("lr", "fm") else {"batch_norm": True}
    outputs = 3 if name in ("fm", "xdeepfm", "finalmlp") else None
    model = zoo.randomized(zoo.build, name, bags=bags, encoded=True, outputs=outputs, **options)
    batch = {key: array for key, array in sorted(zoo.draw(7).items()) if key != "label"}
    widths = {"tags": "tags", "shares": "tags", "history": "history", "clicks": "clicks"}
    graph = Graph()
    inputs = {key: graph.input(key, array.dtype, [None, None]) for key, array in batch.items()}
    sizes = {"n": inputs["ids"].shape(end=1)} | {width: inputs[width].shape(1) for width in widths.values()}
    symbols = dict(zip(sizes, jax.export.symbolic_shape(",".join(sizes)), strict=True))
    shapes = {
        key: jax.ShapeDtypeStruct((symbols["n"], symbols.get(widths.get(key), array.shape[1])), array.dtype)
        for key, array in batch.items()
    }
    (result,) = Translator(graph, sizes).call(jax.make_jaxpr(model.__call__)(shapes), list(inputs.values()))
    (found,) = session_of(graph, result, tmp_path / "model.onnx").run(None, batch)
    np.testing.assert_allclose(found, jax.jit(model.__call__)(batch), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("sizes", [(0,), (1, 39, 40), (5, 1599, 1600, 3000)])
def test_the_search_counts_boundaries_as_numpy_does(sizes, tmp_path):
    rng = np.random.default_rng(0)
    boundaries = [np.sort(rng.choice(5000, size, replace=False)).astype(float) for size in sizes]
    numbers = np.tile([-np.inf, *range(5001), np.inf], (len(sizes), 1)).T
    graph = Graph()
    counts = boundaries_reached(boundaries, graph.input("x", float, [None, len(sizes)]))
    (found,) = session_of(graph, counts, tmp_path / "model.onnx").run(None, {"x": numbers})
    assert found.T.tolist() == [np.searchsorted(own, numbers[:, 0], "right").tolist() for own in boundaries]


def test_large_tables_go_into_a_second_file(on_events, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(onnx_graph, "MIN_EXTERNAL_BYTES", 1000)
    run = jobs.load(on_events / "run")
    run.export(tmp_path / "served", format="onnx")
    (tmp_path / "served").rename(tmp_path / "moved")
    rows = run.transform._example_records(5, 0)
    assert (tmp_path / "moved" / "model.onnx.data").stat().st_size > run.model.fields.embedding.weight.nbytes
    np.testing.assert_allclose(loaded(tmp_path / "moved")(rows)["prediction"], run.predict(rows), atol=1e-5)


def test_a_hashed_feature_is_refused_by_name_and_nothing_is_left(trained, tmp_path):
    with pytest.raises(bridge.features.FeatureError, match="'user_id' is hashed: use kind") as refusal:
        jobs.load(trained / "run").export(tmp_path / "served", format="onnx")
    assert "'city_hour' is crossed" in str(refusal.value) and not (tmp_path / "served").exists()
    with pytest.raises(jobs.JobError, match="'jax', 'onnx' or 'mlflow', not 'torch'"):
        jobs.load(trained / "run").export(tmp_path / "served", format="torch")


def test_an_export_that_differs_from_its_run_is_not_written(several, tmp_path, monkeypatch):
    translate = onnx_format._model_outputs
    monkeypatch.setattr(onnx_format, "_model_outputs", lambda *arguments: translate(*arguments) * 1.01)
    with pytest.raises(jobs.JobError, match="differs from the run's"):
        jobs.load(several / "run").export(tmp_path / "served", format="onnx")
    assert not (tmp_path / "served").exists()


def test_an_export_of_format_1_opens():
    found = loaded(TESTS / "fixtures" / "onnx-1")({"country": "NA", "dose": 0.3})
    assert found["probability"][0] == pytest.approx([0.36945059, 0.26787363, 0.36267578], rel=1e-5)  # as run-2 does


SERVE = """
import importlib.util, json, numpy, onnxruntime
assert not any(map(importlib.util.find_spec, ["tensorspan", "jax", "pyarrow", "onnx"]))
session = onnxruntime.InferenceSession("model.onnx")
print(session.run(["prediction"], json.loads(input()))[0].tolist())
"""


@pytest.mark.slow
def test_a_process_with_only_onnx_runtime_gives_the_runs_predictions(exported, tmp_path):
    run, folder, _ = exported
    rows = run.transform._example_records(5, 0.2)
    inputs = to_inputs(json.loads((folder / "schema.json").read_text()), rows)
    python = bare_python(tmp_path / "python", lambda name: name.startswith(("onnxruntime", "numpy")))
    text = json.dumps({name: array.tolist() for name, array in inputs.items()})
    printed = subprocess.check_output([python, "-I", "-c", SERVE], input=text, cwd=folder, text=True)
    np.testing.assert_allclose(json.loads(printed), run.predict(rows), atol=1e-5)


@pytest.mark.slow
def test_the_manuals_java_program_gives_the_runs_prediction(spark, tmp_path):
    java = Path(os.environ["JAVA_HOME"], "bin", "java")
    jars = list((TOOLS / "onnx").glob("onnxruntime-*.jar"))
    if not jars or not java.with_name("javac").exists():
        pytest.skip("needs a Java compiler, and the jar of ONNX Runtime from `make onnx`")
    frame = spark.sql(
        "SELECT IF(id % 2 = 0, 'köln', 'oslo') AS city, id % 50 AS price, id % 3 = 0 AS y FROM range(400)"
    )
    run = jobs.train(frame, tmp_path / "run", {"data": {"label": "y"}, "train": {"epochs": 1}})
    run.export(tmp_path / "served", format="onnx")
    (source,) = re.findall(r"^```java\n(.*?)^```", (TESTS.parent / "docs/serving.md").read_text(), re.M | re.S)
    (tmp_path / "Score.java").write_text(source)
    printed = subprocess.check_output([java, "-cp", jars[0], "Score.java"], cwd=tmp_path, text=True)
    expected = run.predict({"city": ["köln", None], "price": [12, None]})
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-5)
