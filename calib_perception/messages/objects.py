"""calib_perception/ObjectArray, which holds every field of `Detections`, and CornerCase."""

import math
import struct
from functools import cache, lru_cache
from typing import Any

import numpy as np
from rosbags.interfaces import Nodetype

from calib_perception.calibration.shift import Shift
from calib_perception.detections import (
    BOX_2D_FIELDS,
    BOX_3D_FIELDS,
    Detections,
    Detections2D,
    Detections3D,
    SensorStatistics,
)
from calib_perception.errors import InputError
from calib_perception.geometry.boxes import rotate_vectors
from calib_perception.geometry.transforms import quaternions_to_rotations, rotations_to_quaternions
from calib_perception.messages import cdr
from calib_perception.messages.common import convert_header, create_header
from calib_perception.messages.vision import validate_box_count
from calib_perception.monitor.criteria import CornerCase, Reason
from calib_perception.samples import SampleStatistics
from calib_perception.utils.arrays import Array

_OBJECT, _PREFIX_TYPE = "calib_perception/msg/Object", f"{cdr.OBJECTS}Prefix"
_TYPE_CODES = {"float64": "f8", "int32": "i4", "uint32": "u4"}
_EMPTY = np.empty(0)


def encode_objects(detections: Detections) -> bytes:
    """Encode an ObjectArray."""
    return cdr.encode_message(create_object_array(detections))


def create_object_array(detections: Detections) -> Any:
    """Create an ObjectArray. A value that is None becomes NaN, -1 or an empty array."""
    count, sensor, intervals = len(detections), detections.sensor_statistics, detections.intervals

    def get_rows(column: Array | None) -> Any:
        return [_EMPTY] * count if column is None else map(np.ravel, column)

    flips = detections.flip_probabilities if isinstance(detections, Detections3D) else None
    columns = (  # in the order of Object.msg
        detections.classes.tolist(),
        detections.scores,
        detections.raw_scores,
        *map(get_rows, (detections.boxes, detections.covariances, detections.raw_covariances)),
        [np.nan] * count if flips is None else flips,
        [detections.interval_level or np.nan] * count,
        *(get_rows(None if intervals is None else intervals[..., end]) for end in (0, 1)),
        [-1] * count if detections.point_counts is None else detections.point_counts,
        _create_sample_messages(detections.samples, count),
    )
    alignment = rotations_to_quaternions(detections.ground_alignment[None])[0]
    sector_counts = _EMPTY if sensor.points_per_sector is None else sensor.points_per_sector
    return cdr.get_message_class(cdr.OBJECTS)(
        header=create_header(detections.header),
        model_id=detections.model_id,
        map_id=detections.map_id or "",
        class_ids=list(detections.model_classes),
        levelling=cdr.get_message_class("geometry_msgs/Quaternion")(*alignment),
        sensor=cdr.get_message_class("calib_perception/SensorStatistics")(
            np.asarray(sector_counts, "u4"),
            np.nan if sensor.brightness is None else sensor.brightness,
            *([0, 0] if detections.image_size is None else detections.image_size.tolist()),
            sensor.checksum or 0,
        ),
        objects=list(map(cdr.get_message_class(_OBJECT), *columns)),
    )


def _create_sample_messages(samples: SampleStatistics | None, count: int) -> list[Any]:
    message_class, nan = cdr.get_message_class("calib_perception/SampleStatistics"), np.nan
    if samples is None:
        return [message_class(0, _EMPTY, _EMPTY, nan, nan, nan, _EMPTY, nan, nan)] * count
    columns = (  # in the order of SampleStatistics.msg
        samples.counts.tolist(),
        *(samples.class_means, samples.class_deviations, samples.class_spread),
        *(samples.entropy, samples.mutual_information, samples.box_deviations, samples.box_spread),
        [nan] * count if samples.mask_uncertainty is None else samples.mask_uncertainty,
    )
    return [message_class(*row) for row in zip(*columns, strict=True)]


def decode_objects(data: bytes) -> Detections:
    """Decode an ObjectArray. One with no objects is 2D if it has an image size."""
    message, classes, columns = parse_object_columns(data)
    sensor, class_count = message.sensor, len(message.class_ids)
    is_2d = columns["box"].shape[1] == len(BOX_2D_FIELDS) if classes else sensor.image_width > 0
    width = len(BOX_2D_FIELDS if is_2d else BOX_3D_FIELDS)

    def get_column(field: str, *shape: int, dtype: type = float) -> Array:
        try:
            return columns.get(field, _EMPTY).astype(dtype).reshape(len(classes), *shape)
        except ValueError:
            raise InputError(f"an object's {field} does not fit a box of {width} values") from None

    def get_covariances(field: str) -> Array | None:
        return None if classes and not columns[field].size else get_column(field, width, width)

    def get_estimates(field: str) -> Array | None:
        values = get_column(field)
        return None if classes and np.isnan(values).all() else values

    samples = intervals = None
    if classes and columns["interval_lower"].size:
        bounds = get_column("interval_lower", width), get_column("interval_upper", width)
        intervals = np.stack(bounds, axis=2)
    if classes and columns["samples.count"].any():
        samples = SampleStatistics(
            counts=get_column("samples.count", dtype=int),
            class_means=get_column("samples.class_means", class_count),
            class_deviations=get_column("samples.class_deviations", class_count),
            entropy=get_column("samples.entropy"),
            mutual_information=get_column("samples.mutual_information"),
            box_deviations=get_column("samples.box_deviations", width),
            box_spread=get_column("samples.box_spread"),
            mask_uncertainty=get_estimates("samples.mask_uncertainty"),
        )
    boxes, sector_counts = get_column("box", width), sensor.points_per_sector.astype(int)
    interval_level = float(columns["interval_level"][0]) if classes else math.nan
    fields: dict[str, Any] = {
        "header": convert_header(message.header),
        "sensor_statistics": SensorStatistics(
            checksum=sensor.checksum if len(sector_counts) or sensor.image_width else None,
            points_per_sector=sector_counts if len(sector_counts) else None,
            brightness=None if math.isnan(sensor.brightness) else sensor.brightness,
        ),
        "model_id": message.model_id,
        "model_classes": tuple(message.class_ids),
        "map_id": message.map_id or None,
        "classes": np.array(classes, str),
        "scores": get_column("score"),
        "raw_scores": get_column("raw_score"),
        "covariances": get_covariances("covariance"),
        "raw_covariances": get_covariances("raw_covariance"),
        "intervals": intervals,
        "interval_level": None if math.isnan(interval_level) else interval_level,
        "samples": samples,
    }
    if is_2d:
        size = np.array([sensor.image_width, sensor.image_height]) if sensor.image_width else None
        return Detections2D(**fields, aligned_boxes=boxes, raw_aligned_boxes=boxes, image_size=size)
    q, point_counts = message.levelling, get_column("point_count", dtype=int)
    alignment = quaternions_to_rotations(np.array([[q.x, q.y, q.z, q.w]]))[0]
    boxes[:, :3] = rotate_vectors(boxes, alignment)
    return Detections3D(
        **fields,
        ground_alignment=alignment,
        aligned_boxes=boxes,
        raw_aligned_boxes=Shift.from_map_id(message.map_id).invert().apply(boxes),
        flip_probabilities=get_estimates("flip_probability"),
        point_counts=None if point_counts.min(initial=0) < 0 else point_counts,
    )


def parse_object_columns(data: bytes) -> tuple[Any, list[str], dict[str, Array]]:
    """Return an ObjectArray's leading fields, its classes, and its numeric columns by field path.

    After its class, every object of a message has the same layout, so NumPy reads all at once:
    for 30 objects, 6 times as fast as through the rosbags type store.
    """
    prefix, offset = cdr.decode_prefix(data, _register_prefix_type(), cdr.OBJECTS)
    byte_order, body, dtype = "<" if data[1] else ">", data[4:], None
    read_uint32, classes, rows = struct.Struct(f"{byte_order}I").unpack_from, [], []
    try:
        offset += -offset % 4 + 4
        for _ in range(validate_box_count(read_uint32(body, offset - 4)[0])):
            end = offset + 4 + read_uint32(body, offset)[0]
            classes.append(body[offset + 4 : end - 1].decode())
            start = end + -end % 8
            dtype = _infer_dtype(body, start, byte_order) if dtype is None else dtype
            rows.append(body[start : (offset := start + dtype.itemsize)])
        if offset > len(body):
            raise struct.error
    except (ValueError, struct.error):
        expected = f"a whole {cdr.OBJECTS} whose objects have one layout"
        raise InputError(f"the {len(data)} bytes are not {expected}") from None
    if dtype is None:
        return prefix, [], {}
    table = np.frombuffer(b"".join(rows), dtype)
    fields = _list_numeric_fields()
    lengths = np.array([table[f"{name}.length"] for name, _, is_array in fields if is_array])
    if (lengths != lengths[:, :1]).any():
        raise InputError("the objects' arrays differ in length")
    return prefix, classes, {name: table[name] for name, _, _ in fields}


def _infer_dtype(body: bytes, start: int, byte_order: str) -> "np.dtype[Any]":
    """Return the structured dtype of the object at `start`. CDR aligns each value to its size."""
    offset, fields = 0, []
    for name, code, is_array in _list_numeric_fields():
        item_size, count = int(code[1]), 1
        if is_array:
            (count,) = struct.unpack_from(f"{byte_order}I", body, start + offset)
            fields.append((f"{name}.length", f"{byte_order}u4", offset))
            offset += 4
        offset += -offset % item_size if count else 0
        shape = f"({count},)" if is_array else ""
        fields.append((name, shape + byte_order + code, offset))
        offset += item_size * count
    if start + offset > len(body):
        raise struct.error
    return _create_dtype(tuple(fields), offset)


@lru_cache(maxsize=64)
def _create_dtype(fields: tuple[tuple[str, str, int], ...], size: int) -> "np.dtype[Any]":
    names, formats, offsets = zip(*fields, strict=True)
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})


@cache
def _register_prefix_type() -> str:
    constants, fields = cdr.get_type_store().fielddefs[cdr.OBJECTS]
    cdr.get_type_store().register({_PREFIX_TYPE: (constants, fields[:-1])})
    return _PREFIX_TYPE


@cache
def _list_numeric_fields(type_name: str = _OBJECT, path: str = "") -> list[tuple[str, str, bool]]:
    """Return each numeric field's dotted path, its NumPy type code, and whether it is an array."""
    fields: list[tuple[str, str, bool]] = []
    definitions: Any = cdr.get_type_store().fielddefs[type_name][1]
    for name, (node_type, field_type) in definitions:
        if node_type == Nodetype.NAME:
            fields += _list_numeric_fields(field_type, f"{path}{name}.")
        elif node_type == Nodetype.SEQUENCE:
            fields.append((path + name, _TYPE_CODES[field_type[0][1][0]], True))
        elif field_type[0] in _TYPE_CODES:
            fields.append((path + name, _TYPE_CODES[field_type[0]], False))
    return fields


def encode_corner_case(case: CornerCase) -> bytes:
    """Encode a CornerCase."""
    reason_class = cdr.get_message_class("calib_perception/Reason")
    reasons = [
        reason_class(**vars(reason) | {"object_indices": np.array(reason.object_indices, "u4")})
        for reason in case.reasons
    ]
    header, sensors = create_header(case.header), list(case.objects)
    arrays = list(map(create_object_array, case.objects.values()))
    return cdr.encode_fields(cdr.CORNER_CASE, header, case.severity, reasons, sensors, arrays)


def decode_corner_case(data: bytes) -> CornerCase:
    """Decode a CornerCase."""
    message = cdr.decode_message(data, cdr.CORNER_CASE)
    if (count := len(message.objects)) != len(message.sensors):
        raise InputError(f"the corner case has {count} object arrays for sensors={message.sensors}")
    reasons = []
    for reason in message.reasons:
        fields = reason.criterion, reason.description, reason.value, reason.threshold, reason.sensor
        reasons.append(Reason(*fields, tuple(reason.object_indices.tolist())))
    frames = (decode_objects(cdr.encode_message(array)) for array in message.objects)
    objects = dict(zip(message.sensors, frames, strict=True))
    return CornerCase(convert_header(message.header), tuple(reasons), objects, message.severity)
