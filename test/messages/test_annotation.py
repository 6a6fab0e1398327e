"""Detections drawn on an image."""

from dataclasses import replace

import numpy as np
from PIL import Image

from calib_perception.detections import Detections
from calib_perception.messages.visualization import annotate_image


def test_band_width_follows_the_covariance_and_the_input_image_is_unchanged():
    frame = Detections.plain(["vélo"], [0.9], [[100, 100, 120, 80]])
    frame = replace(frame, covariances=np.diag([36.0, 4, 1e-6, 1e-6])[None])
    image = Image.new("RGB", (200, 200))
    is_drawn = np.array(annotate_image(image, frame)).any(axis=2)
    columns, rows = np.flatnonzero(is_drawn[100, 100:]), np.flatnonzero(is_drawn[100:, 130])
    assert np.abs([columns[0] - 50, columns[-1] - 70, rows[0] - 37, rows[-1] - 43]).max() <= 1
    assert not image.getbbox()
