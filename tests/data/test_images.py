import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from shuffledet.data.checks import image_files
from shuffledet.data.dataset import load_dataset
from shuffledet.data.images import read_image, upright_rgb
from shuffledet.errors import InputError
from tests.data import writers as w
from tests.data.writers import picture, refusal, said, write

RAMP = np.linspace(0, 4095, 40 * 80).reshape(40, 80)


def png(width, height, bits, colour_type, rows):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


def colour_tiff(pixels, compress):
    """Pillow cannot write 16-bit colour."""
    body = zlib.compress(pixels.tobytes()) if compress else pixels.tobytes()
    height, width, _ = pixels.shape
    tags = {
        256: width,
        257: height,
        258: 16,
        259: 8 if compress else 1,
        262: 2,
        273: 8,
        277: 3,
        279: len(body),
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return (
        b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


@pytest.fixture(params=["small", "large"])
def data(request, tmp_path, monkeypatch):
    """A dataset that is decoded in full, and one of which only headers are read."""
    if request.param == "large":
        monkeypatch.setattr(image_files, "SMALL_SET_IMAGES", 0)
    return w.yolo(tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_orientation_is_applied_once(tmp_path, suffix):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        file = picture(tmp_path / f"a.{suffix}", exif=exif)
        with file.open("rb") as stream:
            expected = ImageOps.exif_transpose(Image.open(stream))
        image, size = read_image(file)
        assert size == expected.size == ((40, 80) if orientation >= 5 else (80, 40))
        assert image_files.inspect_images([file], decode=False)[0].size == size
        for result in (image, upright_rgb(image), upright_rgb(Image.open(file))):
            assert np.array_equal(result, expected)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("LA", "PNG"), ("1", "PNG")]
    + [("RGB", kind) for kind in ("WEBP", "TIFF", "BMP", "JPEG")],
)
def test_any_mode_and_format_under_any_suffix_is_rgb(tmp_path, mode, kind):
    source = Image.open(picture(tmp_path / "source.png")).convert(mode)
    source.save(tmp_path / "a.png", kind, quality=95) if kind != "TIFF" else source.save(
        tmp_path / "a.png", kind
    )
    image, size = read_image(tmp_path / "a.png")
    assert (image.mode, size) == ("RGB", (80, 40))
    assert np.abs(np.asarray(image, float) - np.asarray(source.convert("RGB"))).mean() < 5


@pytest.mark.parametrize(
    "kind", ["grey.png", "grey.tif", "float.tif", "colour.png", "colour.tif", "zipped.tif"]
)
def test_deep_pixels_keep_their_contrast(tmp_path, kind):
    file, colour = tmp_path / kind, np.stack([RAMP] * 3, axis=2)
    if kind == "colour.png":
        write(file, png(80, 40, 16, 2, b"".join(b"\0" + row.tobytes() for row in colour.astype(">u2"))))
    elif kind in ("colour.tif", "zipped.tif"):
        write(file, colour_tiff(colour.astype("<u2"), compress=kind == "zipped.tif"))
    else:
        Image.fromarray(RAMP.astype(np.float32 if kind == "float.tif" else np.uint16)).save(file)
    assert np.abs(np.asarray(read_image(file)[0]) - colour * 255 / 4095).max() < 0.6


@pytest.mark.parametrize(
    ("size", "reduced"), [((16, 16), (16, 16)), ((8000, 6000), (1000, 750)), ((4000, 30), (500, 4))]
)
def test_extreme_sizes_and_reduced_decoding(tmp_path, size, reduced):
    Image.new("L", size).save(tmp_path / "a.jpg")
    image, full = read_image(tmp_path / "a.jpg", longest=320)
    assert (image.size, full) == (reduced, size)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "TIFF", "WEBP"])
def test_a_truncated_image_is_named_and_left_as_it_is(data, kind):
    file = picture(data.parent / "val/images/c.jpg", (400, 200), format=kind)
    half = file.read_bytes()[: file.stat().st_size // 2]
    write(file, half)
    assert "c.jpg: " in refusal(data) and file.read_bytes() == half


def test_empty_and_false_images_are_named_together(data):
    write(data.parent / "train/images/a.jpg", "")
    write(data.parent / "train/images/b.jpg", "<html>")
    assert "a.jpg: the image file is empty" in refusal(data) and "b.jpg: is not an image" in refusal(data)


def test_bytes_after_the_picture_are_harmless(data):
    file = data.parent / "val/images/c.jpg"
    write(file, file.read_bytes() + b"a phone's trailer")
    assert w.scenes_of(load_dataset(data)) == w.SCENES


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    with pytest.raises(InputError, match="limit of 120,000,000 pixels"):
        read_image(write(tmp_path / "a.png", png(side, side, 8, 0, b"")))


def test_a_renamed_copy_in_val_is_reported_as_a_pair(data):
    original = data.parent / "train/images/a.jpg"
    write(data.parent / "val/images/c.jpg", original.read_bytes())
    assert f"c.jpg: this val picture is also in train, as {original}" in said(load_dataset(data))


def test_so_is_a_resized_copy(tmp_path):
    data = w.yolo(tmp_path)
    original = Image.open(picture(tmp_path / "train/images/a.jpg", (640, 480)))
    original.resize((300, 225)).save(tmp_path / "val/images/c.jpg", quality=70)
    assert "also in train" in said(load_dataset(data))


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_sheet_is_visible(tmp_path, mode, ink, paper):
    image = Image.new("RGBA", (20, 20), (ink, ink, ink, 0))
    image.paste((ink, ink, ink, 255), (5, 5, 10, 10))
    image.convert(mode).save(tmp_path / "ink.png")
    pixels = np.asarray(read_image(tmp_path / "ink.png")[0])
    assert (pixels[7, 7, 0], pixels[0, 0, 0]) == (ink, paper)
    assert np.ptp(read_image(tmp_path / "ink.png", rule="min-max")[0]) == 0


@pytest.mark.parametrize(
    ("dtype", "place", "value"),
    [
        (np.uint16, np.s_[20, 30], 65535),
        (np.uint16, np.s_[:, 30], 0),
        (np.float32, np.s_[10:20, 20:60], -9999),
        (np.float32, np.s_[10:20, 20:60], -3.4e38),
        (np.float32, np.s_[10:20, 20:60], np.nan),
        (np.int32, np.s_[10:20, 20:60], -32768),
    ],
)
def test_outliers_leave_the_contrast_alone(tmp_path, dtype, place, value):
    clean = np.tile(np.linspace(3000, 3500, 80), (40, 1)).astype(dtype)
    spoilt = clean.copy()
    spoilt[place] = value
    seen = []
    for pixels in (clean, spoilt):
        Image.fromarray(pixels).save(tmp_path / "deep.tif")
        seen.append(np.asarray(read_image(tmp_path / "deep.tif")[0])[clean == spoilt])
    assert np.array_equal(*seen) and np.ptp(seen[0]) == 255


def test_a_tiny_bright_object_is_no_outlier(tmp_path):
    pixels = np.random.default_rng(0).integers(990, 1010, (200, 200)).astype(np.uint16)
    pixels[50:53, 50:53] = 40_000
    Image.fromarray(pixels).save(tmp_path / "star.png")
    assert (np.asarray(read_image(tmp_path / "star.png")[0])[..., 0] > 1).sum() == 9
