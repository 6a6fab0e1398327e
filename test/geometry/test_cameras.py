"""Camera projection and CameraInfo decoding."""

from dataclasses import replace

import numpy as np
import pytest
from factories import HEADER, make_random_rotations

from calib_perception.errors import InputError
from calib_perception.geometry.cameras import Intrinsics, decompose_projection
from calib_perception.messages import cdr
from calib_perception.messages.rig import decode_camera_info, encode_camera_info

CAMERA_MATRIX = np.array([[700.0, 0, 600], [0, 710, 180], [0, 0, 1]])
INTRINSICS = Intrinsics.from_camera_matrix((1200, 360), CAMERA_MATRIX)


def test_decompose_projection_recovers_intrinsics_and_extrinsics(rng):
    for rotation in make_random_rotations(rng, 50):
        translation = rng.normal(size=3)
        matrix, extrinsics = decompose_projection(
            2.5 * CAMERA_MATRIX @ np.column_stack([rotation, translation])
        )
        assert matrix == pytest.approx(CAMERA_MATRIX, abs=1e-8)
        assert extrinsics.rotation == pytest.approx(rotation)
        assert extrinsics.translation == pytest.approx(translation)


@pytest.mark.parametrize(
    ("model", "distortion", "expected"),
    [
        ("plumb_bob", [-0.3, 0.1, 0.002, -0.001, 0.05], [976.544, 53.1656]),
        (
            "rational_polynomial",
            [0.5, 0.1, 0.002, -0.001, 0.05, 0.8, 0.2, 0.03],
            [977.0885, 52.9815],
        ),
        ("equidistant", [0.1, -0.05, 0.02, -0.01], [984.7211, 49.9276]),
    ],
)
def test_distortion_matches_opencv(model, distortion, expected):
    """The expected pixels come from cv2.projectPoints and cv2.fisheye.projectPoints."""
    intrinsics = replace(INTRINSICS, model=model, distortion=np.array(distortion))
    pixels = intrinsics.project_raw(np.array([[3.0, -1, 5], [0, 0, 2], [1, 1, -1]]))
    assert pixels[:2] == pytest.approx(np.array([expected, [600, 180]]), abs=1e-3)
    assert np.isnan(pixels[2]).all()


def test_camera_info_round_trips_and_rejects_zero_matrix():
    frame_id, intrinsics = decode_camera_info(encode_camera_info(HEADER, INTRINSICS))
    assert (frame_id, intrinsics.size) == ("lidar", INTRINSICS.size)
    assert intrinsics.project_rectified(np.array([1.0, 1, 10])) == pytest.approx([670, 251])
    with pytest.raises(InputError, match="not calibrated"):
        decode_camera_info(
            encode_camera_info(HEADER, Intrinsics.from_camera_matrix((9, 9), 0 * CAMERA_MATRIX))
        )


def decode_cropped(x, y, width, height, binning):
    info = cdr.decode_message(encode_camera_info(HEADER, INTRINSICS), cdr.CAMERA_INFO)
    roi = replace(info.roi, x_offset=x, y_offset=y, width=width, height=height)
    info = replace(info, roi=roi, binning_x=binning[0], binning_y=binning[1])
    return decode_camera_info(cdr.encode_message(info))[1]


@pytest.mark.parametrize(
    ("roi", "binning", "size", "pixel"),
    [
        ((0, 0, 0, 0), (1, 1), (1200, 360), (670, 251)),
        ((0, 0, 0, 0), (2, 4), (600, 90), (335, 62.75)),
        ((400, 100, 600, 200), (0, 0), (600, 200), (270, 151)),
        ((400, 100, 600, 200), (2, 2), (300, 100), (135, 75.5)),
    ],
)
def test_roi_and_binning_adjust_intrinsics(roi, binning, size, pixel):
    intrinsics, point = decode_cropped(*roi, binning), np.array([1.0, 1, 10])
    assert intrinsics.size == size
    assert intrinsics.project_raw(point) == pytest.approx(pixel)
    assert intrinsics.project_rectified(point) == pytest.approx(pixel)


def test_roi_outside_image_is_rejected():
    with pytest.raises(InputError, match=r"600 x 200 at \(700, 0\).*1200 x 360"):
        decode_cropped(700, 0, 600, 200, (0, 0))
