"""A row gives the same features from every source, or is refused."""

import datetime
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from fitting import fit_table
from support import TESTS, settings

from tensorspan import bridge
from tensorspan.bridge import features
from tensorspan.bridge._base.storage import json_sha256
from tensorspan.bridge.features import Bucketized, Crossed, FeatureError, Hashed, Identity, Vocabulary

FRACTIONS = [0.1, 0.1, 0.2, 0.7]
TRAINING = pa.table(
    {
        "float": pa.array(FRACTIONS, pa.float32()),
        "double": FRACTIONS,
        "widened": np.float32(FRACTIONS).astype(float),
        "zip": ["0101", "0101", "2000", "x"],
        "code": ["0101"] * 4,
        "id": [101, 101, 2**53 + 1, 7],
        "flag": [True, True, False, None],
    }
)
FLOATS = ("float", "double", "widened")
FEATURES = {
    **{name: Vocabulary() for name in (*FLOATS, "zip", "id", "flag")},
    **{f"{name} hashed": Hashed(name, buckets=10**9) for name in (*FLOATS, "code")},
    **{f"{name} cut": Bucketized(name, boundaries=[0.7]) for name in FLOATS},
    "listed": Vocabulary("float", values=[0.7, 0.1]),
    "cross": Crossed(columns=FLOATS, buckets=10**9),
}
ROW = TRAINING.to_pylist()[0]
HOUR = {"hour": Identity("at", part="hour", buckets=24)}
FIRST = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("same")
    fit_table(TRAINING, FEATURES).save(folder)
    return folder


def with_floats(type):
    return TRAINING.to_pydict() | dict.fromkeys(FLOATS, pa.array(FRACTIONS, type))


def lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def test_floats_and_doubles_give_the_same_ids_whichever_was_fitted(folder):
    transform = features.load(folder)
    found = lists(transform.apply(with_floats(pa.float64())))
    assert found == lists(transform.apply(with_floats(pa.float32()))) == lists(transform.apply(TRAINING))
    for name in FLOATS:
        assert found[name] == [3, 3, 4, 5] and found[f"{name} cut"] == [3, 3, 3, 4]
    assert found["listed"] == [4, 4, 2, 3]


def test_a_double_that_float32_or_a_parser_has_rounded_is_the_known_one(folder):
    doubles = [float(np.float32(0.7)), np.nextafter(0.7, 0), 0.699999, None]
    found = features.load(folder).apply(TRAINING.to_pydict() | {"double": doubles})
    assert found["double"].tolist() == [5, 5, 2, 1] and found["double cut"].tolist() == [4, 4, 3, 1]


def test_a_transform_of_format_1_shows_its_precision_and_its_codes_by_its_values(folder, tmp_path):
    features.load(folder).save(tmp_path)
    body = json.loads((tmp_path / "features.json").read_text())
    body = {"format": body["format"], "version": 1, "features": body["features"]}
    (tmp_path / "features.json").write_text(json.dumps(body | {"sha256": json_sha256(body)}))
    transform = features.load(tmp_path)
    assert transform.digest == json_sha256(body) and transform.text_columns == ["zip"]
    for type in (pa.float32(), pa.float64()):
        found = transform.apply(with_floats(type))
        assert [found[name].tolist() for name in FLOATS] == [[3, 3, 4, 5]] * 3
    with pytest.raises(FeatureError, match="knows as the text '0101'"):
        transform.apply(ROW | {"zip": 101})


def test_zip_codes_that_pandas_read_as_numbers_are_refused_and_the_advice_works(folder):
    transform = features.load(folder)
    text = TRAINING[:3].to_pandas().to_csv(index=False)
    with pytest.raises(FeatureError, match=r"'zip' holds a value .* the text '0101'.*dtype=\{'zip': str\}"):
        transform.apply(pd.read_csv(io.StringIO(text)))
    as_text = pd.read_csv(io.StringIO(text), dtype=dict.fromkeys(transform.text_columns, str))
    assert lists(transform.apply(as_text)) == lists(transform.apply(TRAINING[:3]))
    assert transform.apply(ROW | {"zip": 2000})["zip"].tolist() == [4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"code": 101}, "is hashed as text"),
        ({"id": "0101"}, "holds the text '0101', and its categories were fitted on numbers"),
        ({"double": "0.1"}, "holds the text '0.1'"),
        ({"id": float(2**53 + 1)}, "lost its last digits"),
        ({"flag": "TRUE"}, "holds the text 'TRUE', and its categories were fitted on booleans"),
        ({"flag": 1}, "holds numbers, and its categories were fitted on booleans"),
    ],
)
def test_a_value_that_would_pass_for_an_unseen_one_is_refused(folder, change, message):
    with pytest.raises(FeatureError, match=message):
        features.load(folder).apply(ROW | change)


def test_times_fitted_without_a_zone_keep_their_wall_clock_in_tokyo(session):
    transform = features.fit(session.sql("SELECT TIMESTAMP_NTZ'2024-01-01 21:00' AS at"), HOUR)
    in_utc = pa.table({"at": pa.array([datetime.datetime(2024, 1, 1, 12)], pa.timestamp("us", "UTC"))})
    with settings(session, spark_sql_session_timeZone="Asia/Tokyo"):
        frame = session.sql("SELECT TIMESTAMP'2024-01-01 21:00' AS at")
        found = bridge.to_numpy(transform.apply(frame, keep=["at"]))
        assert found["hour"].tolist() == [FIRST + 21] and found["at"].tolist() == [datetime.datetime(2024, 1, 1, 12)]
        in_tokyo = features.fit(frame.selectExpr("CAST(at AS TIMESTAMP_NTZ) AS at"), HOUR)
    with pytest.raises(FeatureError, match="has times with a zone"):
        in_tokyo.apply(in_utc)
    for source in ({"at": "2024-01-01T21:00+09:00"}, pd.DataFrame({"at": [pd.Timestamp(0, tz="Asia/Tokyo")]})):
        with pytest.raises(FeatureError, match="has times with a zone"):
            transform.apply(source)


def test_times_fitted_with_a_zone_in_utc_are_refused_without_one_in_tokyo(spark):
    with settings(spark, spark_sql_session_timeZone="UTC"):
        transform = features.fit(spark.sql("SELECT TIMESTAMP'2024-01-01 12:00:00Z' AS at"), HOUR)
    with settings(spark, spark_sql_session_timeZone="Asia/Tokyo"):
        frame = spark.sql("SELECT TIMESTAMP'2024-01-01 12:00:00Z' AS at")
        assert bridge.to_numpy(transform.apply(frame))["hour"].tolist() == [FIRST + 12]
        for source in (frame.toPandas(), frame.selectExpr("CAST(at AS TIMESTAMP_NTZ) AS at")):
            with pytest.raises(FeatureError, match="has times without a zone"):
                transform.apply(source)


@pytest.mark.parametrize(
    "first", [datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1, tzinfo=datetime.timezone.utc)]
)
def test_records_that_mix_kinds_of_time_are_refused(first):
    transform = features.Transform(HOUR, frozenset(), {})
    with pytest.raises(FeatureError, match="mixes dates, times with a zone and times without one"):
        transform.apply([{"at": first}, {"at": datetime.datetime(2024, 1, 1, 12)}])


def test_a_transform_of_format_2_opens():
    transform = features.load(TESTS / "fixtures" / "transform-2")
    found = transform.apply({"rate": 0.2, "city": " oslo", "at": "2024-01-01T21:00", "share": 1.0})
    assert lists(found) == {"rate": [4], "city": [3], "city_weights": [1], "hour": [FIRST + 21]}
    assert transform.apply({"rate": 0.1, "city": "?", "at": None, "share": 1.0})["city"].tolist() == [1]
    assert transform._usual_ranges() == {"city_weights": (0, 6)}
