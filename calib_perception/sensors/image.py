"""Decoding of sensor_msgs images to RGB, without cv_bridge."""

import io
import re
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageStat, UnidentifiedImageError

from calib_perception.detections import Header
from calib_perception.errors import InputError
from calib_perception.utils.arrays import Array

MAX_PIXELS = 50_000_000
_ENCODING_ALIASES = {"8uc1": "mono8", "8uc3": "bgr8", "8uc4": "bgra8"}
_ENCODING_ALIASES |= {"yuv422": "uyvy", "yuv422_yuy2": "yuyv"}
_ENCODINGS = re.compile(r"(mono|rgba?|bgra?|bayer_(?:rggb|bggr|gbrg|grbg))(8|16)|(uyvy|yuyv)")
_DEPTH_FORMATS = re.compile(r"16uc1|32fc1|64fc1|compresseddepth|\brvl\b")
_VIDEO_FORMATS = re.compile(r"h\.?26[456]|x26[45]|hevc|\bav1|vp[89]|theora|mpeg")
_NAL_START_CODES = (b"\0\0\1", b"\0\0\0\1")
_FULL_RANGE_LUT = np.clip(
    [(np.arange(256) - 16) * 255 / 219, *[(np.arange(256) - 128) * 255 / 224 + 128] * 2], 0, 255
)
"""Expands cameras' limited-range YCbCr: luma in [16, 235] and chroma in [16, 240]."""


@dataclass(frozen=True, eq=False)
class Picture:
    """A camera frame: a Pillow image in RGB mode, with its header."""

    header: Header
    image: Image.Image
    checksum: int = 0
    """CRC-32 of the message's data."""

    def compute_brightness(self) -> float:
        """Return the mean intensity in [0, 1], over a 64 x 64 subsample of the pixels."""
        subsample = self.image.resize((64, 64), Image.Resampling.NEAREST)
        return sum(ImageStat.Stat(subsample).mean) / (3 * 255)


def convert_image_message(header: Header, message: Any) -> Picture:
    """Convert a sensor_msgs/Image in a mono, RGB, Bayer or YUV 4:2:2 encoding."""
    width, height, encoding = message.width, message.height, message.encoding.strip().lower()
    _reject_depth_and_video(encoding)
    if not (match := _ENCODINGS.fullmatch(_ENCODING_ALIASES.get(encoding, encoding))):
        raise InputError(f"encoding={message.encoding!r} is not supported")
    _check_size(width, height)
    layout, byte_order = match[1] or match[3], ">" if message.is_bigendian else "<"
    dtype = np.dtype(f"{byte_order}u2" if match[2] == "16" else "u1")
    channel_count = 2 if match[3] else len(layout) if layout[:3] in ("rgb", "bgr") else 1
    data, row_bytes = message.data, width * channel_count * dtype.itemsize
    step = message.step or row_bytes  # some custom publishers leave step at 0
    if step < row_bytes or not step * (height - 1) + row_bytes <= len(data) <= step * height:
        raise InputError(
            f"a {width} x {height} {encoding} image with step={message.step} does not fit "
            f"its {len(data)} bytes"
        )
    # A step of 4 * width may be valid padding, unless every fourth byte is constant (alpha).
    is_suspect_step = channel_count == 3 and step == 4 * width
    if is_suspect_step and np.ptp(data[3::4]) == 0 < np.ptp(data[:row_bytes]):
        raise InputError(f"encoding={encoding} has 3 channels, but the image data has 4")
    strides = step, channel_count * dtype.itemsize, dtype.itemsize
    pixels = np.ndarray((height, width, channel_count), dtype, data, strides=strides)
    return Picture(header, _convert_to_rgb(pixels, layout), zlib.crc32(data))


def convert_compressed_message(header: Header, message: Any) -> Picture:
    """Convert a CompressedImage. `format` is free text, so the codec is detected from the data."""
    format_text, data = message.format.lower(), message.data.tobytes()
    _reject_depth_and_video(format_text)
    if data.startswith(_NAL_START_CODES):
        raise InputError("the image is video, such as H.264; decode it to an Image first")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
        _check_size(*image.size)
        image.load()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "neither JPEG nor PNG" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"cannot decode the image, format={message.format!r}: {cause}") from None
    if image.mode == "L" or image.mode.startswith("I"):
        bayer = re.match("bayer_(rggb|bggr|gbrg|grbg)", format_text)
        image = _convert_to_rgb(np.asarray(image)[..., None], bayer[0] if bayer else "mono")
    return Picture(header, image if image.mode == "RGB" else image.convert("RGB"), zlib.crc32(data))


def _reject_depth_and_video(encoding: str) -> None:
    if match := _DEPTH_FORMATS.search(encoding):
        raise InputError(f"the image is depth ({match[0]}); the detector needs colour or greyscale")
    if match := _VIDEO_FORMATS.search(encoding):
        raise InputError(f"the image is video ({match[0]}); decode it to an Image first")


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"image size {width} x {height} must be 1 to {MAX_PIXELS:,} pixels")


def _convert_to_rgb(pixels: Array, layout: str) -> Image.Image:
    height, width, _ = pixels.shape
    if pixels.dtype.itemsize > 1:
        # Many cameras store 10 or 12 bits in the low bits of 16, which would otherwise look black.
        maximum = pixels.max()
        pixels = (pixels >> (2 if maximum < 1024 else 4 if maximum < 4096 else 8)).astype(np.uint8)
    if layout == "mono":
        return Image.fromarray(pixels[..., 0]).convert("RGB")
    if layout.startswith("bayer"):
        return Image.fromarray(_demosaic_bilinear(pixels[..., 0], layout[-4:]))
    if layout in ("uyvy", "yuyv"):
        if width % 2:
            raise InputError(f"width={width} must be even for a YUV 4:2:2 image")
        luma, chroma = pixels[..., layout.index("y")], pixels[..., layout.index("u")]
        planes = luma, chroma[:, ::2].repeat(2, axis=1), chroma[:, 1::2].repeat(2, axis=1)
        ycbcr = Image.merge("YCbCr", [Image.fromarray(plane) for plane in planes])
        return ycbcr.point(_FULL_RANGE_LUT.round().astype(int).ravel().tolist()).convert("RGB")
    raw_mode = layout.upper().replace("A", "X")
    return Image.frombytes("RGB", (width, height), pixels.tobytes(), "raw", raw_mode)


def _demosaic_bilinear(mosaic: Array, pattern: str) -> Array:
    """Return RGB (H, W, 3). As in ROS, `pattern` is the top-left 2 x 2 pixels, row-major."""
    if min(mosaic.shape) < 2:
        raise InputError(f"Bayer image shape={mosaic.shape} must be at least (2, 2)")
    padded, rgb = np.pad(mosaic, 1, "reflect").astype(np.uint16), np.empty((*mosaic.shape, 3), "u1")
    for row, column in np.ndindex(2, 2):
        for channel, colour in enumerate("rgb"):
            output = rgb[row::2, column::2, channel]
            offsets = [
                (row + dy, column + dx)
                for dy, dx in np.ndindex(3, 3)
                if pattern[(row + dy + 1) % 2 * 2 + (column + dx + 1) % 2] == colour
            ]
            offsets = [(row + 1, column + 1)] if pattern[2 * row + column] == colour else offsets
            total = sum(padded[y::2, x::2][: len(output), : output.shape[1]] for y, x in offsets)
            output[...] = (total + len(offsets) // 2) // len(offsets)
    return rgb
