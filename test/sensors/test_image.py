"""Tests of Image and CompressedImage decoding."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from factories import HEADER
from PIL import Image

from calib_perception.errors import InputError
from calib_perception.sensors.image import convert_compressed_message, convert_image_message

COLOURS = np.array(
    [[200, 30, 30], [30, 200, 30], [30, 30, 200], [250, 250, 20], [0, 0, 0], [255] * 3]
)
PATCHES = np.kron(COLOURS.reshape(2, 3, 3), np.ones((8, 8, 1))).astype(np.uint8)
GREY = PATCHES[..., 1]


def make_bayer_mosaic(rgb, pattern):
    channels = np.reshape(["rgb".index(colour) for colour in pattern], (2, 2))
    channel_indices = np.tile(channels, np.add(rgb.shape[:2], 1) // 2)[: len(rgb), : rgb.shape[1]]
    return np.take_along_axis(rgb, channel_indices[..., None], axis=2)[..., 0]


def pack_yuv422(order):
    """Encode PATCHES as limited-range BT.601, with the components in `order`."""
    matrix = [[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]
    y, u, v = np.moveaxis(np.round(PATCHES / 255 @ np.transpose(matrix) + [16, 128, 128]), 2, 0)
    lumas = [y[:, ::2], y[:, 1::2]]
    planes = [lumas.pop(0) if name == "y" else {"u": u, "v": v}[name][:, ::2] for name in order]
    return np.stack(planes, axis=2).astype(np.uint8)


WITH_ALPHA = np.dstack([PATCHES, np.full_like(GREY, 7)])
PIXELS_BY_ENCODING = {
    "rgb8": PATCHES,
    "bgr8": PATCHES[..., ::-1],
    "8UC3": PATCHES[..., ::-1],
    "rgba8": WITH_ALPHA,
    "bgra8": WITH_ALPHA[..., [2, 1, 0, 3]],
    "bgr16": PATCHES[..., ::-1] * np.uint16(257),
    **{name: pack_yuv422("uyvy") for name in ("yuv422", "uyvy")},
    **{name: pack_yuv422("yuyv") for name in ("yuv422_yuy2", "yuyv")},
    **{
        f"bayer_{order}8": make_bayer_mosaic(PATCHES, order)
        for order in ("rggb", "bggr", "gbrg", "grbg")
    },
    "bayer_grbg16": make_bayer_mosaic(PATCHES, "grbg") * np.uint16(256),
}


def make_image_message(encoding, values, padding=0, is_bigendian=False, **overrides):
    rows = values.astype(values.dtype.newbyteorder(">" if is_bigendian else "<")).reshape(
        len(values), -1
    )
    rows = np.pad(
        np.ascontiguousarray(rows).view(np.uint8), [(0, 0), (0, padding)], constant_values=99
    )
    fields = {"width": 24, "height": 16, "step": rows.shape[1], "data": rows.ravel()}
    return SimpleNamespace(encoding=encoding, is_bigendian=is_bigendian, **fields | overrides)


def make_compressed_message(image, codec, format_text):
    image.save(file := io.BytesIO(), codec)
    return SimpleNamespace(format=format_text, data=np.frombuffer(file.getvalue(), np.uint8))


def sample_patch_colours(picture):
    return np.asarray(picture.image)[4::8, 4::8].reshape(-1, 3).astype(int)


@pytest.mark.parametrize("encoding", PIXELS_BY_ENCODING)
@pytest.mark.parametrize(("padding", "is_bigendian"), [(0, False), (5, True), (24, False)])
def test_every_encoding_decodes_to_expected_rgb(encoding, padding, is_bigendian):
    picture = convert_image_message(
        HEADER, make_image_message(encoding, PIXELS_BY_ENCODING[encoding], padding, is_bigendian)
    )
    assert (picture.image.size, picture.image.mode) == ((24, 16), "RGB")
    assert np.abs(sample_patch_colours(picture) - COLOURS).max() <= (
        3 if "y" in encoding[:2] else 0
    )


@pytest.mark.parametrize("shift", [0, 2, 4, 8], ids=["8 bits", "10", "12", "16"])
def test_mono_image_decodes_at_any_bit_depth(shift):
    values = GREY.astype(np.uint16) << shift if shift else GREY
    picture = convert_image_message(
        HEADER, make_image_message("mono16" if shift else "MONO8", values, step=0)
    )
    assert np.array_equal(picture.image, np.dstack([GREY] * 3))


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_demosaicing_is_exact_for_linear_ramps_of_odd_size(pattern):
    rows, columns = np.indices((9, 11))
    ramps = np.dstack([4 * rows + 8 * columns, 200 - 8 * rows, 12 * columns]).astype(np.uint8)
    message = make_image_message(
        f"bayer_{pattern}8", make_bayer_mosaic(ramps, pattern), width=11, height=9
    )
    assert np.array_equal(
        np.asarray(convert_image_message(HEADER, message).image)[1:-1, 1:-1], ramps[1:-1, 1:-1]
    )


@pytest.mark.parametrize(
    ("values", "codec", "format_text"),
    [
        (PATCHES, "JPEG", "rgb8; jpeg compressed bgr8"),
        (PATCHES, "PNG", "jpeg"),
        (WITH_ALPHA, "PNG", ""),
        (make_bayer_mosaic(PATCHES, "gbrg"), "PNG", "bayer_gbrg8; png compressed "),
    ],
)
def test_codec_is_detected_from_data(values, codec, format_text):
    picture = convert_compressed_message(
        HEADER, make_compressed_message(Image.fromarray(values), codec, format_text)
    )
    assert np.abs(sample_patch_colours(picture) - COLOURS).max() <= (25 if codec == "JPEG" else 0)


def test_16_bit_png_is_scaled_without_saturation():
    message = make_compressed_message(
        Image.fromarray(GREY * np.uint16(257)), "PNG", "mono16; png compressed"
    )
    assert np.array_equal(
        np.asarray(convert_compressed_message(HEADER, message).image)[..., 0], GREY
    )


@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        (make_image_message("16UC1", GREY.astype(np.uint16)), r"depth \(16uc1\)"),
        (make_image_message("32FC1", GREY.astype(np.float32)), r"depth \(32fc1\)"),
        (make_image_message("h264", GREY), r"video \(h264\)"),
        (make_image_message("nv21", GREY), "'nv21' is not supported"),
        (make_image_message("rgb8", GREY), "does not fit its 384 bytes"),
        (make_image_message("bgr8", WITH_ALPHA, step=0), "does not fit"),
        (make_image_message("bgr8", WITH_ALPHA), "has 3 channels, but the image data has 4"),
        (make_image_message("rgb8", PATCHES, width=10**5, height=10**5), "50,000,000 pixels"),
        (make_image_message("rgb8", PATCHES[:, :0], width=0), "size 0 x 16"),
    ],
)
def test_invalid_image_error_names_cause(message, expected_error):
    with pytest.raises(InputError, match=expected_error):
        convert_image_message(HEADER, message)


@pytest.mark.parametrize(
    ("format_text", "data", "expected_error"),
    [
        ("16UC1; compressedDepth png", b"", "depth"),
        ("hevc", b"", r"video \(hevc\)"),
        ("", b"\0\0\0\1\x67", "video"),
        ("jpeg", b"GIF89a", "neither JPEG nor PNG"),
    ],
)
def test_invalid_compressed_image_error_names_cause(format_text, data, expected_error):
    with pytest.raises(InputError, match=expected_error):
        convert_compressed_message(
            HEADER, SimpleNamespace(format=format_text, data=np.frombuffer(data, "u1"))
        )


@pytest.mark.filterwarnings("ignore")
def test_corrupted_message_decodes_or_raises_input_error(rng):
    rejected_count = 0
    for trial in range(1500):
        name = rng.choice(list(PIXELS_BY_ENCODING))
        sizes = {key: int(rng.integers(40)) for key in rng.choice(["width", "height", "step"], 1)}
        message, decode = (
            make_image_message(name, PIXELS_BY_ENCODING[name], **sizes),
            convert_image_message,
        )
        if trial % 2:
            message = make_compressed_message(
                Image.fromarray(PATCHES), rng.choice(["PNG", "JPEG"]), ""
            )
            message.data, decode = message.data.copy(), convert_compressed_message
            message.data[rng.integers(len(message.data), size=2)] = rng.integers(256)
        try:
            assert decode(HEADER, message).image.mode == "RGB"
        except InputError:
            rejected_count += 1
    assert 500 < rejected_count < 1400
