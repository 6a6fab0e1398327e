"""Rasterization of scans into BEV grids and point lists."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binned_statistic_2d, binned_statistic_dd

from calib_perception.lidar.preprocessing import DENSITY, SLICE_COUNTS, ZERO_POINT, Grid, PointList

GRID = Grid("heights", x=(-4, 4), y=(-4, 8), z=(0, 5), cell_size=0.5)
BOUNDS = [GRID.x, GRID.y, GRID.z]


def compute_features(points, out=None, grid=GRID, reflectance=None):
    """Rasterize `points`, and dequantize the result to [-1, 1]."""
    tensor = grid.rasterize_points(np.reshape(points, (-1, 3)).astype(np.float32), out, reflectance)
    return (tensor.astype(float) - ZERO_POINT) / 127


@pytest.fixture
def points(rng):
    return rng.uniform(-6, 9, (6000, 3)).astype(np.float32)


@pytest.mark.parametrize("encoding", ["occupancy", "pixor"])
def test_occupancy_matches_numpy_histogram(points, encoding):
    counts, _ = np.histogramdd(points, (16, 24, SLICE_COUNTS[encoding]), BOUNDS)
    features = compute_features(points, grid=replace(GRID, encoding=encoding))
    assert np.array_equal(features[..., : SLICE_COUNTS[encoding]], counts > 0)


def test_height_slice_encodes_its_maximum_z(points):
    max_z = binned_statistic_dd(points, points[:, 2], "max", (16, 24, 10), BOUNDS).statistic
    expected = np.nan_to_num(0.3 + 0.7 * (max_z / 0.5 - np.arange(10)))
    assert compute_features(points)[..., :DENSITY] == pytest.approx(expected, abs=0.005)


def test_last_pixor_channel_is_mean_reflectance(points, rng):
    points, reflectance = points[(points[:, 2] >= 0) & (points[:, 2] < 5)], rng.random(6000)
    reflectance = reflectance[: len(points)]
    means = binned_statistic_2d(*points.T[:2], reflectance, "mean", (16, 24), BOUNDS[:2]).statistic
    features = compute_features(
        points, grid=replace(GRID, encoding="pixor"), reflectance=reflectance
    )
    assert features[..., -1] == pytest.approx(np.nan_to_num(means), abs=0.005)


def test_cell_encodes_density_offset_max_height_and_bearing():
    cell = compute_features([[0.05, 3.4, 1.0], [0.15, 3.5 - 1e-4, 3.75]])[8, 14, DENSITY:]
    assert cell == pytest.approx([np.log(3) / 4, -0.6, 0.8, 0.5, 0.015, 0.5], abs=0.01)


def test_reused_buffer_is_cleared_and_returned():
    buffer = GRID.allocate_tensor()
    assert GRID.rasterize_points(np.ones((1, 3), np.float32), buffer) is buffer
    assert np.any(buffer != ZERO_POINT)
    assert not compute_features([], buffer).any()


@pytest.mark.parametrize("encoding", SLICE_COUNTS)
def test_torch_rasterizer_matches_numpy_rasterizer(points, rng, encoding):
    torch = pytest.importorskip("torch")
    from calib_perception.lidar.networks.rasterization import rasterize_points

    grid, reflectance = replace(GRID, encoding=encoding), rng.random(len(points), np.float32)
    batch_indices = np.arange(len(points)) % 2
    rows = torch.from_numpy(np.column_stack([points, reflectance]))
    tensors = rasterize_points(
        grid, rows, torch.from_numpy(batch_indices), torch.zeros(2, 2)
    ).numpy()
    for batch_index, tensor in enumerate(tensors):
        is_member = batch_indices == batch_index
        expected = (
            compute_features(points[is_member], None, grid, reflectance[is_member]) * 127
            + ZERO_POINT
        )
        errors = np.abs(expected - tensor)
        assert errors.max() < 1.01
        assert np.mean(errors > 0.5) < 1e-3


def test_point_list_crops_then_subsamples_uniformly():
    point_list, beams = PointList("points", (0, 9), (0, 9), (0, 9), 1000, 3), np.arange(4000) % 8
    points = np.column_stack([np.linspace(0, 17.999, 4000), np.ones(4000), beams])
    tensor = point_list.rasterize_points(points)
    assert point_list.count_dropped_points(points) == 1000
    assert point_list.count_dropped_points(points[:10]) == 0
    assert np.bincount(tensor[:, 2].astype(int)) == pytest.approx([125] * 8, abs=3)
    assert np.bincount(tensor[:, 0].astype(int)) == pytest.approx([111] * 9, abs=3)
