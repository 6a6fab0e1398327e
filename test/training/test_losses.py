"""The losses and optimiser, and their consistency with the decoders."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import polar
from scipy.stats import multivariate_normal

from calib_perception.geometry.overlap import compute_bev_iou
from calib_perception.lidar.layouts import close_up as layout
from calib_perception.lidar.model import OUTPUT_LAYOUTS

torch = pytest.importorskip("torch")

from calib_perception.lidar.networks.birds_eye import to_signed  # noqa: E402
from calib_perception.lidar.networks.close_up import PatchSampler, compute_box_axes  # noqa: E402
from calib_perception.lidar.networks.loading import build_network  # noqa: E402
from calib_perception.training.crops import CropBatch  # noqa: E402
from calib_perception.training.losses import (  # noqa: E402
    _compute_box_errors,
    _compute_covariance_loss,
    _to_local_frames,
    compute_calibration_loss,
)
from calib_perception.training.optimization import Muon, Trainer  # noqa: E402
from calib_perception.training.recipe import Recipe  # noqa: E402


@pytest.fixture(autouse=True)
def _single_threaded_torch():
    torch.set_num_threads(1)  # on tensors this small, synchronisation outweighs parallelism
    torch.manual_seed(0)


def sample_box_surface(box, rng):
    unit_points = rng.uniform(-0.5, 0.5, (1500, 3))
    unit_points[np.arange(1500), rng.integers(2, size=1500)] = rng.choice([-0.5, 0.5], 1500)
    x, y, z = (unit_points * box[3:6]).T
    cos, sin = np.cos(box[6]), np.sin(box[6])
    return np.column_stack([x * cos - y * sin, x * sin + y * cos, z]).astype("f4") + box[:3]


@pytest.mark.parametrize("preset", ["close_up", "pixor"])
def test_network_overfits_one_box_and_the_decoder_recovers_it(rng, preset):
    recipe = Recipe.from_document({"preset": preset, "classes": ["car"], "calibration_loss": 1})
    grid = recipe.grid.to_square(48)
    recipe = replace(recipe, grid=grid, candidates=64, width=16, learning_rate=0.01)
    box, image = np.float32([0.5, -0.3, 0.8, 3.4, 1.5, 1.6, 2.2]), grid.allocate_tensor()
    grid.rasterize_points(sample_box_surface(box, rng), image)
    centres = grid.compute_output_centres()
    crops = CropBatch(
        images=torch.from_numpy(np.stack([image, image])),
        cell_centres=torch.from_numpy(centres).float(),
        label_mask=torch.ones(2, len(centres), dtype=torch.bool),
        boxes=torch.from_numpy(box).expand(2, 1, 7),
        labels=torch.zeros(2, 1, dtype=torch.long),
        sensors_xy=torch.zeros(2, 2),
    )
    trainer = Trainer(build_network(recipe.to_manifest()), recipe, torch.device("cpu"))
    for step in range(120):
        trainer.train_step(crops, (step + 0.5) / 120)

    with torch.no_grad():
        tensors = [output.numpy() for output in trainer.network.eval()(crops.images[:1])]
    output_layout = OUTPUT_LAYOUTS[preset]
    outputs = dict(zip(output_layout.outputs, tensors, strict=True))
    # A single image does not supervise the cells between a box's centre and its edge.
    is_off_centre = np.linalg.norm(centres[outputs["cells"]] - box[:2], axis=1) > 0.3
    outputs["logits"][..., is_off_centre, :] = -9
    decoded = output_layout.decode(outputs, centres, 0.4)
    assert len(decoded.boxes) == 1
    assert compute_bev_iou(decoded.boxes, box[None])[0, 0] > 0.75
    assert decoded.direction_logits[0] @ [np.cos(box[6]), np.sin(box[6])] > 1


def test_decoded_covariance_matches_the_training_likelihood(rng):
    """Use a mirrored frame, which negates every term that involves the across axis or yaw."""
    columns = rng.normal(0, 0.3, layout.COLUMN_COUNT)
    frame = np.array([0.2, -0.1, np.cos(1), np.sin(1), np.sin(1), -np.cos(1)])
    outputs = {"cells": [0], "frames": [frame], "logits": [[[5.0]]], "boxes": [[columns]]}
    outputs = {name: np.array(values) for name, values in outputs.items()}
    decoded = layout.decode_close_up(outputs, np.zeros((1, 2)), 0.1)
    errors = rng.normal(0, 1e-3, (5, 7))
    true_boxes = _to_local_frames(torch.tensor(frame), torch.tensor(decoded.boxes + errors))

    predicted = torch.tensor(columns).expand(5, -1)
    local_errors = _compute_box_errors(predicted, true_boxes)
    losses = _compute_covariance_loss(predicted, local_errors, 0).numpy()
    expected = -multivariate_normal(cov=decoded.covariances[0]).logpdf(errors)
    assert np.diff(losses) == pytest.approx(np.diff(expected), rel=0.02)


def test_calibration_loss_is_zero_where_variance_equals_squared_error():
    errors = torch.tensor([[0.3, -0.1]] * 3)
    variances = torch.tensor([[0.09, 0.01], [0.12, 0.05], [0.06, 0.01]])
    losses = compute_calibration_loss(variances, errors)
    assert losses.tolist() == pytest.approx([0, 0.05, 0.03], abs=1e-6)


@pytest.mark.parametrize(("yaw", "handedness"), [(0.3, 1), (2.0, -1), (-1.5, 1), (3.1, -1)])
def test_patch_sampler_expresses_a_point_in_the_box_frame(yaw, handedness):
    grid = Recipe.from_document({}).grid.to_square(64)
    along, across = np.array(
        [[np.cos(yaw), np.sin(yaw)], [-handedness * np.sin(yaw), handedness * np.cos(yaw)]]
    )
    image, offset = grid.allocate_tensor(), np.array([0.33, -0.21])
    grid.rasterize_points(np.float32([[*(offset + 1.7 * along - 0.6 * across), 1]]), image)

    def to_tensor(*values):
        return torch.tensor(np.ravel(values), dtype=torch.float32)[None, None]

    axes = compute_box_axes(
        to_tensor(np.cos(2 * yaw), np.sin(2 * yaw)), to_tensor(9 * along + across)
    )
    grids = to_signed(torch.from_numpy(image[None]), axes[0])
    (patch,) = PatchSampler()(
        grids, to_tensor(32, 32).int(), to_tensor(offset / 0.2), *axes
    ).numpy()
    samples = np.argwhere(patch[10] > 0)
    assert len(samples)
    for sample in samples:
        position_cells = 0.9 * (sample - [15.5, 7.5]) + patch[12:, sample[0], sample[1]] / 254
        assert 0.2 * position_cells == pytest.approx([1.7, -0.6], abs=0.005)


def test_muon_step_follows_the_polar_factor_of_the_gradient(rng):
    gradients = rng.normal(size=(2, 8, 3, 3, 3)) * np.geomspace(1, 20, 8)[:, None, None, None]
    matrices = [torch.zeros(gradient.shape, requires_grad=True) for gradient in gradients]
    for weights, gradient, scale in zip(matrices, gradients, (1, 1000), strict=True):
        weights.grad = torch.tensor(scale * gradient, dtype=torch.float32)
    optimiser = Muon(matrices, weight_decay=0.0)
    optimiser.param_groups[0]["lr"] = 1.0
    optimiser.step()
    for weights, gradient in zip(matrices, gradients, strict=True):
        step, (rotation, _) = -weights.detach().numpy().ravel(), polar(gradient.reshape(8, -1))
        assert np.corrcoef(step, rotation.ravel())[0, 1] > 0.97
        assert step.std() == pytest.approx(0.2, rel=0.25)
