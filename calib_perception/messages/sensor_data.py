"""Point clouds and images as sensor_msgs, and instance masks as a MaskArray."""

import re

import numpy as np
from PIL import Image

from calib_perception.detections import Detections2D, Header
from calib_perception.messages import cdr
from calib_perception.messages.common import convert_header, create_header
from calib_perception.sensors.image import (
    Picture,
    convert_compressed_message,
    convert_image_message,
)
from calib_perception.sensors.point_cloud import Cloud, convert_cloud_message
from calib_perception.utils.arrays import Array

_REMEDIES = {
    "livox.*CustomMsg": "Set xfer_format to 0, and Livox's driver publishes a PointCloud2",
    "Packet|(Velodyne|Pandar|Robosense|Rslidar)Scan|UdpFrame": (
        "Run the vendor's decoder, which converts the lidar's packets to a PointCloud2"
    ),
    "/LaserScan$": "A planar scanner has too few returns for 3D detection",
    "/PointCloud$": "The driver must publish a PointCloud2, which has replaced PointCloud",
}


def get_cloud_remedy(type_name: str) -> str:
    """Return advice for a type that lidar drivers publish instead of PointCloud2, or else ""."""
    return next((text for regex, text in _REMEDIES.items() if re.search(regex, type_name)), "")


def decode_cloud(data: bytes) -> Cloud:
    """Decode a PointCloud2."""
    message = cdr.decode_message(data, cdr.POINT_CLOUD)
    return convert_cloud_message(convert_header(message.header), message)


def encode_cloud(header: Header, points: Array) -> bytes:
    """Encode points of x, y, z and intensity, shape (N, 4), as a PointCloud2."""
    field, names = cdr.get_message_class("sensor_msgs/PointField"), ("x", "y", "z", "intensity")
    return cdr.encode_fields(
        cdr.POINT_CLOUD,
        header=create_header(header),
        height=1,
        width=len(points),
        fields=[field(name, 4 * index, field.FLOAT32, 1) for index, name in enumerate(names)],
        is_bigendian=False,
        point_step=16,
        row_step=16 * len(points),
        data=np.ascontiguousarray(points, "<f4").reshape(-1).view(np.uint8),
        is_dense=bool(np.isfinite(points).all()),
    )


def decode_image(data: bytes, type_name: str) -> Picture:
    """Decode an Image or a CompressedImage."""
    message = cdr.decode_message(data, type_name)
    convert = convert_image_message if type_name == cdr.IMAGE else convert_compressed_message
    return convert(convert_header(message.header), message)


def encode_image(header: Header, image: Image.Image) -> bytes:
    """Encode an RGB image as an rgb8 Image."""
    pixels = np.frombuffer(image.tobytes(), np.uint8)
    layout = image.height, image.width, "rgb8", 0, 3 * image.width
    return cdr.encode_fields(cdr.IMAGE, create_header(header), *layout, pixels)


def encode_compressed_image(header: Header, codec: str, data: bytes) -> bytes:
    """Encode the bytes of an image file as a CompressedImage."""
    payload = np.frombuffer(data, np.uint8)
    return cdr.encode_fields(cdr.COMPRESSED_IMAGE, create_header(header), codec, payload)


def encode_masks(detections: Detections2D) -> bytes:
    """Encode the instance masks as a MaskArray, which is empty if there are none."""
    mask_class, messages = cdr.get_message_class("calib_perception/Mask"), []
    for mask in [] if detections.masks is None else detections.masks:
        pixels = mask.probability.ravel(), mask.deviation.ravel()
        messages.append(mask_class(mask.left, mask.top, *mask.probability.shape[::-1], *pixels))
    return cdr.encode_fields(cdr.MASKS, create_header(detections.header), messages)
