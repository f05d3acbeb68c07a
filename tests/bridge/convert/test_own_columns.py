"""A user's column that is named like a companion stays a column, and an image's file never passes for its pixels."""

import numpy as np
import pyarrow as pa
import pytest

from tensorspan import bridge
from tensorspan.bridge import ConversionError, Tensor

TABLE = pa.table(
    {
        "face": [0.5, 1.5],
        "face_mask": [True, False],
        "box": [[1, 2], [3, 4]],
        "box_lengths": [1, 2],
        "box_mask_2": [[True, False], [False, True]],
        "cut": [5, 6],
        "cut_offsets": [0, 2],
        "tags": [[1], [2, 3]],
        "tags_indices": [7, 8],
        "tags_size": [9, 9],
        "age": [None, 40],
    }
)
SPEC = dict.fromkeys(TABLE.column_names, Tensor()) | {"tags": Tensor(ragged=True), "age": Tensor(mask=True)}


@pytest.mark.parametrize("way", ["to_numpy", "stream", "dataset", "a copy"])
def test_columns_named_like_companions_come_back_as_they_were(spark, tmp_path, way):
    arrays = {
        "to_numpy": lambda: bridge.to_numpy(TABLE, SPEC),
        "stream": lambda: next(bridge.stream(TABLE, SPEC, batch_size=2)),
        "dataset": lambda: bridge.materialize(TABLE, tmp_path / "d", SPEC)[:],
        "a copy": lambda: {key: np.array(array.tolist()) for key, array in bridge.to_numpy(TABLE, SPEC).items()},
    }[way]()
    assert [row.asDict() for row in bridge.to_spark(spark, arrays).collect()] == TABLE.to_pylist()


def test_the_bridges_own_mask_marks_nulls_whatever_lies_under_them(spark):
    batch = next(bridge.stream(TABLE, {"age": Tensor(fill=-1, mask=True)}, batch_size=3, last="pad"))
    assert [row.age for row in bridge.to_spark(spark, batch).collect()] == [None, 40, None]


def test_a_mask_of_unknown_origin_that_hides_values_is_refused_until_the_columns_are_named(spark):
    arrays = {"face": np.array([1.0, 2.0, 3.0]), "face_mask": np.array([True, False, False])}
    with pytest.raises(ConversionError, match=r"columns=\['face', 'face_mask'\]"):
        bridge.to_spark(spark, arrays)
    both = bridge.to_spark(spark, arrays, columns=["face", "face_mask"])
    assert list(map(tuple, both.collect())) == [(1, True), (2, False), (3, False)]
    assert list(map(tuple, bridge.to_spark(spark, arrays, columns=["face"]).collect())) == [(1,), (None,), (None,)]
    with pytest.raises(ConversionError, match="'face' is not among columns"):
        bridge.to_spark(spark, arrays, columns=["face_mask"])


def test_a_column_that_a_function_hands_back_is_no_mask_of_its_result(spark):
    frame = spark.sql("SELECT id, id = 0 AS face_mask FROM range(0, 2, 1, 1)")
    mapped = bridge.map_batches(frame, lambda batch: batch | {"face": batch["id"] + 5}, returns="face long")
    assert [row.face for row in mapped.collect()] == [5, 6]


FILES = {"PNG": b"\x89PNG\r\n\x1a\n", "JPEG": b"\xff\xd8\xff\xe0", "WebP": b"RIFF\n\0\0\0WEBP", "GIF": b"GIF89a"}


@pytest.mark.parametrize("format", FILES)
@pytest.mark.parametrize("options", [{}, {"pad": 0}, {"pad": 0, "truncate": "end"}])
def test_an_image_file_is_never_taken_for_pixels(format, options):
    table = pa.table({"image": [bytes(64 * 64 * 3), FILES[format] + bytes(300)]})
    with pytest.raises(ConversionError, match=f"holds a {format} file, and not its pixels, at row 1.\nDecode"):
        bridge.to_numpy(table, {"image": Tensor(shape=(64, 64, 3), **options)})
    assert bridge.to_numpy(table)["image_lengths"].tolist() == [64 * 64 * 3, len(FILES[format]) + 300]


def test_other_bytes_of_the_wrong_size_get_no_advice_to_pad_an_image():
    with pytest.raises(ConversionError, match="if the bytes are compressed, decode them first") as error:
        bridge.to_numpy(pa.table({"image": [b"\x1f\x8b"]}), {"image": Tensor(shape=(2, 2))})
    assert "pad" not in str(error.value)
