import io
import json
import platform
import struct
import zlib

import numpy as np
import pandas as pd
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pytest
from pictures import opened, picture, saved
from support import TESTS

from tensorspan import bridge
from tensorspan.bridge import ConversionError, Image, Tensor


@pytest.fixture(params=["to_numpy", "stream", "materialize"])
def decode(request, tmp_path):
    """Decode files that arrive in batches of two, through each entry point."""

    def decoded(files, **options):
        table = pa.Table.from_batches(pa.table({"x": pa.array(files, pa.binary())}).to_batches(2))
        spec = {"x": Image(**options)}
        if request.param == "to_numpy":
            return bridge.to_numpy(table, spec)["x"]
        if request.param == "stream":
            return np.concatenate([batch["x"] for batch in bridge.stream(table, spec, batch_size=3)])
        bridge.materialize(table, tmp_path, spec, overwrite=True)
        return bridge.open(tmp_path)[:]["x"]

    return decoded


def distance(ours, theirs):
    assert ours.shape == np.shape(theirs) and ours.dtype == np.uint8
    return np.abs(ours.astype(int) - theirs).max()


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_every_format_and_mode_gives_pillows_pixels(decode, mode):
    image = picture()
    translucent = image.copy()
    translucent.putalpha(picture(seed=1).convert("L"))
    files = [saved(image, format) for format in ("JPEG", "PNG", "WebP")]
    files += [saved(image.convert(stored)) for stored in ("L", "LA", "P", "1")]
    files += [saved(image.convert(stored), "JPEG") for stored in ("L", "CMYK")]
    files += [saved(translucent), saved(translucent, "WebP"), saved(image.convert("P"), transparency=3)]
    files += [saved(image, "JPEG", progressive=True), saved(image, "JPEG") + b"trailing bytes"]
    assert distance(decode(files, mode=mode), [opened(file, mode) for file in files]) == 0


def test_sixteen_bits_of_grey_are_scaled_and_not_clipped(decode):
    file = saved(PIL.Image.fromarray(np.uint16([[0, 255, 256, 0x8000, 0xFFFF]])))
    assert decode([file], mode="L").ravel().tolist() == [0, 0, 1, 128, 255]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_size_scales_until_the_image_covers_it_and_crops_the_centre(decode, mode, machine, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    images = [picture(*size).convert(mode) for size in ((30, 90), (90, 30), (4, 5), (12, 16), (1, 1))]
    expected = [np.asarray(PIL.ImageOps.fit(image, (16, 12), PIL.Image.Resampling.BILINEAR)) for image in images]
    pixels = decode(list(map(saved, images)), size=(12, 16), mode=mode)
    assert distance(pixels, np.reshape(expected, pixels.shape)) <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WebP"])
def test_images_are_turned_upright_also_when_decoded_at_a_smaller_scale(decode, format):
    files = []
    for orientation in range(1, 9):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        files.append(saved(picture(200, 320), format, exif=exif))
    upright = [PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file))).convert("RGB") for file in files]
    assert distance(decode(files[4:]), np.stack(upright[4:])) == 0
    expected = [PIL.ImageOps.fit(image, (20, 60), PIL.Image.Resampling.BILINEAR) for image in upright]
    assert distance(decode(files, size=(60, 20)), np.stack(expected)) <= 12


def png_that_claims(height, width):
    file = bytearray(saved(picture()))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


BAD = {
    "cut JPEG": (saved(picture(90, 90), "JPEG")[:-200], "JPEG file that is cut or damaged"),
    "cut PNG": (saved(picture())[:300], "PNG file that is cut or damaged"),
    "cut WebP": (saved(picture(), "WebP")[:-40], "WebP file that is cut or damaged"),
    "GIF": (saved(picture(), "GIF"), "holds a GIF file"),
    "page": (b"<html>Not found</html>", "no JPEG, PNG or WebP file, but 22 bytes that begin with b'<html>"),
    "empty": (b"", "but 0 bytes"),
    "null": (None, "is null"),
    "huge": (png_that_claims(60_000, 50_000), "60,000 x 50,000 pixels, and the limit is 268,435,456"),
    "animation": (saved(picture(), save_all=True, append_images=[picture(seed=1)]), "an animation"),
}


@pytest.mark.parametrize("name", BAD)
@pytest.mark.parametrize("size", [None, (8, 8)])
def test_a_bad_file_is_an_error_with_its_column_and_row(decode, name, size):
    file, message = BAD[name]
    good = saved(picture())
    with pytest.raises(ConversionError, match=f"column 'x' .*{message}.* at row 3.\n"):
        decode([good, good, good, file, file], size=size)


def test_without_a_size_all_images_must_have_one(decode):
    with pytest.raises(ConversionError, match=r"30 x 40 pixels, and then one of 40 x 30 at row 2.\n.*Image\(size="):
        decode([saved(picture())] * 2 + [saved(picture(40, 30))])


def test_executors_decode_and_compare_their_sizes(routed, tmp_path):
    files = [saved(picture(seed=seed), "JPEG") for seed in range(4)]
    frame = routed.createDataFrame([(file,) for file in files], "x binary")
    expected = np.stack(list(map(opened, files)))
    assert distance(bridge.materialize(frame, tmp_path / "same", {"x": Image()})[:]["x"], expected) == 0
    corners = bridge.map_batches(frame, lambda batch: batch["x"][:, 0, 0, 0], {"x": Image()}, returns="red int")
    assert [row.red for row in corners.collect()] == expected[:, 0, 0, 0].tolist()
    other = routed.createDataFrame([(saved(picture(5, 6)),)], "x binary").coalesce(1)
    with pytest.raises(ConversionError, match="then one of 5 x 6 at row 0 of partition"):
        bridge.materialize(frame.union(other), tmp_path / "other", {"x": Image()})


@pytest.mark.parametrize("source", ["image", "binaryFile"])
def test_sparks_sources_are_taken_as_they_come(spark, source, tmp_path):
    translucent = picture(seed=2)
    translucent.putalpha(100)
    files = [saved(picture()), saved(picture(seed=1).convert("L")), saved(translucent)]
    (folder := tmp_path / "files").mkdir()
    for number, file in enumerate(files):
        (folder / f"{number}.png").write_bytes(file)
    order = "image.origin" if source == "image" else "path"
    frame = spark.read.format(source).load(str(folder)).orderBy(order)
    spec = {"image": Image(mode="RGBA")}
    expected = [opened(file, "RGBA") for file in files]
    assert distance(bridge.to_numpy(frame, spec)["image"], expected) == 0
    assert distance(bridge.materialize(frame, tmp_path / "stored", spec)[:]["image"], expected) == 0
    (folder / "3.png").write_bytes(b"not an image")
    with pytest.raises(ConversionError, match=r"(Spark could not decode|no JPEG).* at row 3"):
        bridge.to_numpy(spark.read.format(source).load(str(folder)).orderBy(order), spec)


def test_a_dataset_stores_the_files_and_reads_them_in_any_order(tmp_path):
    files = [saved(picture(200, 300, seed), "JPEG", quality=95) for seed in range(40)]
    frame = pd.DataFrame({"id": range(40), "photo": files})
    spec = {"id": Tensor(), "x": Image("photo", size=(64, 64))}
    dataset = bridge.materialize(frame, tmp_path, spec)
    assert dataset.schema["x"] == (np.uint8, (40, 64, 64, 3))
    assert sum(dataset.files.values()) < 1.05 * sum(map(len, files))
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 2
    whole = bridge.to_numpy(frame, spec)["x"]
    for batch in dataset.batches(16, seed=1, last="pad"):
        assert (batch["x"] == whole[batch["id"]] * batch["_valid"][:, None, None, None]).all()


def test_version_2_of_a_dataset_opens():
    dataset = bridge.open(TESTS / "fixtures" / "dataset-2")
    assert dataset[:]["x"].tolist() == [[[[255, 0, 0]] * 2], [[[0, 0, 255]] * 2]]


def test_no_rows_give_arrays_without_rows(tmp_path):
    table = pa.table({"x": pa.array([], pa.binary())})
    assert bridge.to_numpy(table, {"x": Image(size=(2, 3))})["x"].shape == (0, 2, 3, 3)
    assert bridge.materialize(table, tmp_path, {"x": Image()})[:]["x"].shape == (0, 0, 0, 3)


@pytest.mark.parametrize(
    ("column", "message"),
    [(["a.jpg"], "binaryFile"), ([[b""]], "Explode"), ([{"bytes": b"", "path": ""}], r"Image\('x.bytes'\)")],
)
def test_a_column_of_another_type_is_refused_with_the_fix(column, message):
    with pytest.raises(ConversionError, match=message):
        bridge.to_numpy(pa.table({"x": column}), {"x": Image()})


@pytest.mark.parametrize("options", [{"size": 224}, {"size": (0, 5)}, {"size": (2, 2, 3)}, {"mode": "BGR"}])
def test_invalid_options_are_refused(options):
    with pytest.raises(ConversionError, match=next(iter(options))):
        Image(**options)
