"""The rules of conversion, on Arrow sources, where they need no JVM."""

import datetime
import decimal
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import assert_same

from tensorspan import bridge
from tensorspan.bridge import ConversionError, Tensor

NAN = float("nan")


def convert(values, tensor=None, type=None, **options):
    array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, type)
    return bridge.to_numpy(pa.table({"x": array}), tensor and {"x": tensor}, **options)


def lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def test_a_long_column_with_a_null_stays_long():
    values = [2**53 + 1, None, 2**63 - 1]
    with pytest.raises(ConversionError, match=r"(?s)column 'x' is null at row 1\..*fill="):
        convert(values)
    assert_same(convert(values, fill=-1), {"x": np.array([2**53 + 1, -1, 2**63 - 1])})
    assert lists(convert(values, Tensor(mask=True))) == {"x": [2**53 + 1, 0, 2**63 - 1], "x_mask": [True, False, True]}


def test_fill_replaces_null_and_never_nan():
    np.testing.assert_array_equal(convert([NAN, None, 1.0])["x"], [NAN, NAN, 1])
    np.testing.assert_array_equal(convert([NAN, None, 1.0], fill=7)["x"], [NAN, 7, 1])
    np.testing.assert_array_equal(convert([NAN, None, 1.0], Tensor(fill=8), fill=7)["x"], [NAN, 8, 1])


def test_the_calls_fill_applies_only_where_it_fits():
    table = pa.table({"s": ["a", None], "t": [datetime.date(2020, 1, 1), None], "f": [1.0, None]})
    assert lists(bridge.to_numpy(table, fill=0.5)) == {
        "s": [[97], [0]],
        "s_lengths": [1, 0],
        "t": [datetime.date(2020, 1, 1), None],
        "f": [1.0, 0.5],
    }
    with pytest.raises(ConversionError, match="is null at row 1"):
        convert([1, None], fill=0.5)
    with pytest.raises(ConversionError, match="fill=300 doesn't fit column 'x', which becomes int8"):
        convert([1], Tensor(fill=300), pa.int8())
    assert convert([None], type=pa.date32(), fill=datetime.date(2001, 2, 3))["x"] == np.datetime64("2001-02-03")


def test_null_inside_a_list_null_list_and_empty_list():
    values = [[1, None], None, []]
    with pytest.raises(ConversionError, match=r"(?s)null list at row 1.*pad=0"):
        convert(values)
    with pytest.raises(ConversionError, match=r"(?s)null inside a list at row 0.*fill="):
        convert(values, pad=0)
    expected = {"x": [[1, -1], [9, 9], [9, 9]], "x_lengths": [2, 0, 0], "x_mask": [True, False, True]}
    assert lists(convert(values, Tensor(pad=9, fill=-1, mask=True))) == expected
    assert convert(values, Tensor(pad=9, mask="all"))["x_mask_2"].tolist() == [[True, False], [False] * 2, [False] * 2]


def test_a_null_struct_makes_its_leaves_null():
    struct = pa.StructArray.from_arrays(
        [pa.array([1, 2]), pa.array([3.0, 4.0])], ["a", "b"], mask=pa.array([False, True])
    )
    with pytest.raises(ConversionError, match=r"'x\.a' is null at row 1"):
        convert(struct)
    assert lists(convert(struct, fill=0)) == {"x.a": [1, 0], "x.b": [3, 0]}
    assert lists(bridge.to_numpy(pa.table({"x": struct}), ["x.b"], fill=5)) == {"x.b": [3, 5]}


def test_uneven_lists_name_both_rows_across_batches():
    chunks = pa.chunked_array([[[1, 2], [3, 4]], [[5, 6], [7]]])
    with pytest.raises(ConversionError, match=r"(?s)2 at row 0, 1 at row 3.*pad=0.*ragged=True"):
        convert(chunks)
    assert lists(convert(chunks[:3])) == {"x": [[1, 2], [3, 4], [5, 6]]}


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        (Tensor(shape=(2,), pad=0, truncate="start"), {"x": [[2, 3], [4, 0]], "x_lengths": [2, 1]}),
        (Tensor(shape=(2,), pad=0, truncate="end"), {"x": [[1, 2], [4, 0]], "x_lengths": [2, 1]}),
        (Tensor(shape=(4,), pad=-1), {"x": [[1, 2, 3, -1], [4, -1, -1, -1]], "x_lengths": [3, 1]}),
        (Tensor(shape=(2, 2), pad=0), {"x": [[[1, 2], [3, 0]], [[4, 0], [0, 0]]], "x_lengths": [3, 1]}),
        (Tensor(shape=(1,), truncate="start"), {"x": [[3], [4]]}),
        (Tensor(ragged=True), {"x": [1, 2, 3, 4], "x_offsets": [0, 3, 4]}),
        (Tensor(ragged=True, shape=(2,), truncate="start"), {"x": [2, 3, 4], "x_offsets": [0, 2, 3]}),
    ],
)
def test_shapes_padding_and_truncation(tensor, expected):
    assert lists(convert([[1, 2, 3], [4]], tensor)) == expected


def test_nothing_is_cut_without_truncate():
    with pytest.raises(ConversionError, match=r"(?s)3 values where its shape has room for 2, at row 1.*truncate"):
        convert([[1], [1, 2, 3]], Tensor(shape=(2,), pad=0))
    with pytest.raises(ConversionError, match="at row 1"):
        convert(["a", "abc"], Tensor(shape=(2,)))


def test_nested_ragged_has_offsets_for_each_level():
    assert lists(convert([["ab", ""], [], ["c"]], Tensor(ragged=True))) == {
        "x": [97, 98, 99],
        "x_offsets": [0, 2, 2, 3],
        "x_offsets_2": [0, 2, 2, 3],
    }


def test_bytes_and_text_keep_trailing_nuls():
    assert lists(convert([b"a\0\0", b"\0"])) == {"x": [[97, 0, 0], [0, 0, 0]], "x_lengths": [3, 1]}
    assert lists(convert(["é\0", None], Tensor(dtype="str", fill="?"))) == {"x": ["é\0", "?"]}
    assert lists(convert([["a"], ["b", "c"]], Tensor(dtype="str"), pad=0)) == {
        "x": [["a", ""], ["b", "c"]],
        "x_lengths": [1, 2],
    }
    with pytest.raises(ConversionError, match="is not UTF-8 at row 2"):
        convert([b"a", b"b", b"\xff"], Tensor(dtype="str"))
    with pytest.raises(ConversionError, match="is null at row 0"):
        convert([None, "a"])


def test_binary_with_a_shape_is_little_endian_values():
    images = np.random.default_rng(0).integers(0, 256, (3, 2, 2, 3), np.uint8)
    assert_same(convert([image.tobytes() for image in images], Tensor(shape=(2, 2, 3)), pad=0), {"x": images})
    floats = convert([np.array([1.5, -2], "<f4").tobytes(), None], Tensor(shape=(2,), dtype="float32", mask=True))
    assert_same(floats, {"x": np.float32([[1.5, -2], [0, 0]]), "x_mask": np.array([True, False])})
    with pytest.raises(ConversionError, match="11 values where its shape has room for 12, at row 1"):
        convert([bytes(12), bytes(11)], Tensor(shape=(2, 2, 3)))
    with pytest.raises(ConversionError, match="7 bytes, which is not a whole number of float32 values, at row 0"):
        convert([bytes(7)], Tensor(shape=(2,), dtype="float32"))
    clips = convert([[b"abcd"], []], Tensor(shape=(None, 2, 2), pad=9))
    assert lists(clips) == {"x": [[[[97, 98], [99, 100]]], [[[9, 9], [9, 9]]]], "x_lengths": [1, 0]}


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**31, "int32"),
        (-1, "uint64"),
        (1.5, "int64"),
        (NAN, "int8"),
        (2.0**63, "int64"),
        (2, "bool"),
        (1e39, "float32"),
        (70_000, "float16"),
        (decimal.Decimal("1.25"), "int64"),
        (datetime.datetime(2020, 1, 1, 1), "datetime64[D]"),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused(value, dtype):
    harmless = datetime.datetime(2020, 1, 1) if isinstance(value, datetime.datetime) else type(value)(1)
    with pytest.raises(ConversionError, match=r"column 'x' holds .* can't hold, at row 1"):
        convert([harmless, value], Tensor(dtype=dtype))


def test_an_explicit_float_rounds_and_exact_casts_pass():
    assert_same(convert([0.1, float("inf")], Tensor(dtype="float32")), {"x": np.float32([0.1, "inf"])})
    assert_same(convert([3.0, -0.0], Tensor(dtype="uint8")), {"x": np.uint8([3, 0])})
    assert convert([decimal.Decimal(2**60 + 1)], Tensor(dtype="int64"))["x"].tolist() == [2**60 + 1]
    assert convert([datetime.date(1970, 1, 3)], Tensor(dtype="int32"))["x"].tolist() == [2]


def test_decimals_are_correctly_rounded():
    rng = np.random.default_rng(0)
    for digits in (15, 18):
        values = [decimal.Decimal(f"{n}e-7") for n in rng.integers(-(10**digits), 10**digits, 5000)]
        assert convert(values, type=pa.decimal128(30, 7))["x"].tolist() == [float(value) for value in values]


def test_joined_columns():
    table = pa.table({"a": [1, None], "b": [0.5, 1.5], "l": [[2, 3], [4, 5]], "big": [0, 2**53 + 1]})
    joined = bridge.to_numpy(
        table, {"x": Tensor(["a", "l", "b"], dtype="float32", fill=9, mask=True), "one": Tensor(["b"])}
    )
    assert joined["x"].dtype == np.float32
    assert lists(joined) == {
        "x": [[1, 2, 3, 0.5], [9, 4, 5, 1.5]],
        "x_mask": [[True] * 3, [False, True, True]],
        "one": [[0.5], [1.5]],
    }
    with pytest.raises(ConversionError, match=r"(?s)'big' holds 9007199254740993.*row 1.*dtype='float64'"):
        bridge.to_numpy(table, {"x": Tensor(["b", "big"])})
    with pytest.raises(ConversionError, match=r"have 3 values a row, and shape=\(2, 2\) needs 4"):
        bridge.to_numpy(table, {"x": Tensor(["l", "b"], shape=(2, 2))})


def test_keys_that_would_collide_are_refused():
    table = pa.table({"s": ["a"], "s_lengths": [5], "_valid": [1]})
    with pytest.raises(ConversionError, match=r"(?s)both give the key 's_lengths'.*another name"):
        bridge.to_numpy(table)
    assert lists(bridge.to_numpy(table, {"s": Tensor(), "n": Tensor("s_lengths")})) == {
        "s": [[97]],
        "s_lengths": [1],
        "n": [5],
    }
    with pytest.raises(ConversionError, match="'_valid'"):
        list(bridge.stream(table, ["_valid"], batch_size=1, last="pad"))
    with pytest.raises(ConversionError, match="Did you mean 's_lengths'"):
        bridge.to_numpy(table, ["s_length"])


@pytest.mark.parametrize(
    "options",
    [{"dtype": "complex64"}, {"truncate": "end"}, {"pad": 0, "ragged": True}, {"shape": (1.5,)}, {"columns": []}],
)
def test_a_contradictory_tensor_is_refused(options):
    with pytest.raises(ConversionError):
        Tensor(**options)


@pytest.mark.filterwarnings("ignore:.*every batch will be padded")
def test_one_long_value_does_not_pad_memory_away(tmp_path):
    table = pa.table({"x": [b"a"] * 70_000 + [bytes(5_000_000)]})
    message = r"(?s)because row 70000 has a length of 5,000,000.*ragged=True.*truncate"
    with pytest.raises(ConversionError, match=message):
        bridge.to_numpy(table)
    with pytest.raises(ConversionError, match=message):
        list(bridge.stream(table, batch_size=10_001))
    with pytest.raises(ConversionError, match=message):
        bridge.materialize(table, tmp_path)[:4096]
    with pytest.raises(ConversionError, match="would be padded to"):
        bridge.to_numpy(table, {"x": Tensor(shape=(2**31,), pad=0)})
    assert len(bridge.to_numpy(table, {"x": Tensor(ragged=True)})["x"]) == 5_070_000


def test_padding_a_large_column_in_steps_keeps_every_value():
    lengths = np.random.default_rng(0).integers(0, 40, 100_000)
    values = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.arange(1, lengths.sum() + 1))
    padded = convert(values, pad=0)["x"]
    np.testing.assert_array_equal((padded > 0).sum(1), lengths)
    np.testing.assert_array_equal(padded[padded > 0], np.arange(1, lengths.sum() + 1))


def test_nesting_has_a_stated_limit():
    value = 1
    limit = 24 if np.__version__ < "2" else 48
    for _ in range(limit):
        value = [value]
    assert convert([value])["x"].shape == (1,) * (limit + 1)
    with pytest.raises(ConversionError, match=f"more than {limit} deep"):
        convert([[value]])


@pytest.mark.jax
def test_jax_gets_every_value_or_an_error():
    import jax

    with pytest.raises(ConversionError, match=r"(?s)holds 4294967296.*row 1.*JAX_ENABLE_X64"):
        bridge.to_jax(pa.table({"x": [1, 2**32]}))
    with pytest.raises(ConversionError, match=r"holds 1e\+300"):
        bridge.to_jax(pa.table({"x": [1e300]}))
    arrays = bridge.to_jax(
        pa.table({"i": [[-(2**31)]], "f": [0.1]}), pad=0, device=jax.sharding.SingleDeviceSharding(jax.devices()[0])
    )
    assert_same(arrays, {"i": np.int32([[-(2**31)]]), "i_lengths": np.int32([1]), "f": np.float32([0.1])})
    with pytest.raises(ConversionError, match="dtype='int64'"):
        bridge.to_jax(pa.table({"t": [datetime.date.today()]}))
    with pytest.raises(ConversionError, match="text, which JAX lacks"):
        bridge.to_jax(pa.table({"s": ["a"]}), {"s": Tensor(dtype="str")})


def results_to_adopt():
    table = pa.table(
        {"f": np.arange(99, dtype=np.float32), "l": pa.array([[1], [2, 3], []] * 33, pa.list_(pa.int32()))}
    )
    results = [bridge.to_numpy(table, pad=0), *bridge.stream(table, batch_size=50, pad=0)]
    return [result[name] for result in results for name in "fl"]


@pytest.mark.jax
def test_jax_adopts_results_without_a_copy():
    import jax

    for array in results_to_adopt():
        assert jax.device_put(array, jax.devices("cpu")[0]).unsafe_buffer_pointer() == array.ctypes.data


@pytest.mark.slow
@pytest.mark.extended
def test_pytorch_adopts_results_without_a_copy():
    torch = pytest.importorskip("torch")
    for array in results_to_adopt():
        assert array.flags.writeable and torch.from_numpy(array).data_ptr() == array.ctypes.data


@pytest.mark.parametrize("wrap", [pd.DataFrame, pl.DataFrame, lambda data: duckdb.from_arrow(pa.table(data))])
def test_other_libraries_frames(wrap):
    if wrap is pl.DataFrame and not hasattr(pa, "string_view"):
        with pytest.raises(ConversionError, match="Upgrade pyarrow"):
            bridge.to_numpy(wrap({"s": ["a"]}))
        return
    arrays = bridge.to_numpy(
        wrap({"i": [1, 2], "s": ["a", "a longer text"], "l": [["p"], ["q", "r"]]}),
        {"i": Tensor(), "s": Tensor(dtype="str"), "l": Tensor(dtype="str", pad="-")},
    )
    assert lists(arrays) == {
        "i": [1, 2],
        "s": ["a", "a longer text"],
        "l": [["p", "-"], ["q", "r"]],
        "l_lengths": [1, 2],
    }


def test_pandas_index_and_unnamed_columns_are_not_read():
    frame = pd.DataFrame({"x": [1.0, NAN], "junk": [object(), 1]}, index=[7, 3])
    assert_same(bridge.to_numpy(frame, ["x"], fill=0), {"x": np.array([1, NAN])})
    with pytest.raises(ConversionError, match="column 'junk'"):
        bridge.to_numpy(frame)


LIST_VIEWS = []
if hasattr(pa, "ListViewArray"):
    LIST_VIEWS.append((pa.ListViewArray.from_arrays([2, 0, 1], [1, 2, 2], [7, 8, 9]), [[9], [7, 8], [8, 9]]))


@pytest.mark.parametrize(
    ("array", "plain"),
    [
        (pa.array(["b", None, "a", "b"]).dictionary_encode(), ["b", None, "a", "b"]),
        (pa.RunEndEncodedArray.from_arrays([2, 3], [5, 6]), [5, 5, 6]),
        *LIST_VIEWS,
        (pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int64(), 2)), [[1, 2], None, [3, 4]]),
        (pa.array([b"ab", b"cd", None], pa.binary(2)), [b"ab", b"cd", None]),
        (pa.array([datetime.date(1960, 1, 2)] * 2, pa.date64()), [datetime.date(1960, 1, 2)] * 2),
        (pa.ListArray.from_arrays([0, 1, 3, 4], [1, 2, 3, 4], mask=pa.array([False, True, False])), [[1], None, [4]]),
    ],
)
def test_arrows_encodings_give_what_plain_arrays_do(array, plain):
    for skip in (0, 1):
        assert_same(convert(array[skip:], fill=0, pad=0), convert(plain[skip:], fill=0, pad=0))


@pytest.mark.parametrize("type", [pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")])
def test_a_time_of_day_is_the_span_since_midnight(type):
    times = convert([datetime.time(23, 59, 58), None], type=type)["x"]
    assert times[0] == np.timedelta64(86_398, "s") and np.isnat(times[1])


def test_arrows_tensor_type_keeps_its_shape():
    cubes = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert_same(convert(pa.FixedShapeTensorArray.from_numpy_ndarray(cubes)), {"x": cubes})


@pytest.mark.parametrize(("last", "sizes"), [("keep", [3, 3, 1]), ("drop", [3, 3]), ("pad", [3, 3, 3])])
def test_the_last_batch(last, sizes):
    table = pa.table({"x": np.arange(1, 8), "r": [[i] for i in range(7)], "s": list("abcdefg")})
    spec = {"x": Tensor(), "r": Tensor(ragged=True), "s": Tensor(dtype="str")}
    batches = list(bridge.stream(table, spec, batch_size=3, last=last))
    assert [batch["x"].shape for batch in batches] == [(size,) for size in sizes]
    assert all(("_valid" in batch) == (last == "pad") and batch["r_offsets"][0] == 0 for batch in batches)
    if last == "pad":
        assert lists(batches[-1]) == {
            "x": [7, 0, 0],
            "r": [6],
            "r_offsets": [0, 1, 1, 1],
            "s": ["g", "", ""],
            "_valid": [True, False, False],
        }


def test_progress_is_shown_only_when_asked_for(capsys):
    table = pa.table({"x": np.arange(500)})
    bridge.to_numpy(table)
    assert capsys.readouterr() == ("", "")
    bridge.to_numpy(table, progress=True)
    assert "500 rows" in capsys.readouterr().err


def test_a_log_gets_progress_as_whole_lines(capsys, monkeypatch):
    monkeypatch.setattr("tensorspan.bridge._base.progress.LOG_SECONDS", 0)
    bridge.to_numpy(pa.Table.from_batches(pa.table({"x": np.arange(500)}).to_batches(250)), progress=True)
    log = capsys.readouterr().err
    assert "\nconverted: 250 rows" in log and "\r" not in log


@pytest.mark.parametrize(
    ("package", "absent"),
    [
        ("bridge", "jax pyspark pandas"),
        ("jobs", "jax pyspark"),
        pytest.param("models", "pyspark tensorspan.bridge", marks=pytest.mark.jax),
    ],
)
def test_each_package_keeps_out_of_the_others_imports(package, absent):
    code = f"import sys, tensorspan.{package}; print([name for name in {absent.split()} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.slow
@pytest.mark.extended
def test_one_batch_past_two_gibibytes():
    rows, width = 2100, 1 << 20
    data = np.zeros((rows, width), np.uint8)
    data[:, -1] = np.arange(rows) % 251
    buffers = [None, pa.py_buffer(np.arange(rows + 1) * width), pa.py_buffer(data)]
    table = pa.table({"x": pa.Array.from_buffers(pa.large_binary(), rows, buffers)})
    for read in (bridge.to_numpy, lambda table: next(bridge.stream(table, batch_size=rows))):
        array = read(table)["x"]
        assert array.shape == data.shape and (array[:, -1] == data[:, -1]).all()
        del array


def test_the_padding_of_several_columns_adds_up_to_a_refusal():
    text = pa.array(["a"] * 9999 + ["b" * 30_000])
    with pytest.raises(ConversionError, match=r"row 9999 has a length of 30,000, and 7 more column\(s\) likewise"):
        bridge.to_numpy(pa.table({f"c{index}": text for index in range(8)}))
