"""Training losses of the `close_up` and `pixor` networks."""

import torch
from torch import Tensor
from torch.nn import functional

from calib_perception.lidar.layouts import close_up as layout
from calib_perception.lidar.layouts.single_stage import LOG_VARIANCE_RANGE
from calib_perception.lidar.networks.birds_eye import flatten_cells, to_signed
from calib_perception.lidar.networks.close_up import CloseUpNetwork, rank_cells
from calib_perception.lidar.networks.pixor import PixorNetwork
from calib_perception.training.crops import BACKGROUND, CropBatch
from calib_perception.training.scenes import IGNORED

_MIN_HALF_SIZE_M = 0.6  # so that even a pedestrian is assigned a cell
_PROPOSALS_PER_CROP = 16
_BORDER_M = 2.2  # a patch nearer to the edge would extend beyond the crop
# Along, across, z, and log length, width and height: approximately the IoU loss per unit error.
_ERROR_WEIGHTS = 2.0, 3.0, 1.5, 4.0, 4.0, 3.0
_TRUE_POSITIVE_IOU = 0.45
_ZERO_SCORE_IOU, _FULL_SCORE_IOU = 0.25, 0.85

_PIXOR_POSITIVE_SCALE, _PIXOR_NEGATIVE_SCALE = 0.3, 1.2  # of a box; cells between are ignored
_PIXOR_MIN_HALF_SIZE_M = 0.7  # so that even a pedestrian has a positive cell
_PIXOR_BOX_WEIGHT = 0.25


def compute_focal_loss(logits: Tensor, targets: Tensor, gamma: float = 2) -> Tensor:
    """Compute focal loss for soft targets in [0, 1], summed over the last axis."""
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (entropy * ((logits.sigmoid() - targets) ** 2 + 1e-20) ** (gamma / 2)).sum(dim=-1)


def compute_calibration_loss(variances: Tensor, errors: Tensor) -> Tensor:
    """Compute the norm of variances - errors² (..., D), after Feng et al., arXiv 1909.12358."""
    return torch.linalg.vector_norm(variances - errors**2, dim=-1)


def compute_pixor_loss(
    network: PixorNetwork, crops: CropBatch, calibration_weight: float
) -> Tensor:
    """Compute focal loss on the score plus the Gaussian NLL of the six box targets."""
    logits, predictions = (output.float() for output in network.predict_dense(crops.images))
    centres = crops.cell_centres.expand(len(logits), -1, -1)
    labels, boxes, distances = crops.assign_targets(
        centres, crops.label_mask, _PIXOR_MIN_HALF_SIZE_M, _PIXOR_NEGATIVE_SCALE
    )
    is_positive = (labels >= 0) & (distances <= _PIXOR_POSITIVE_SCALE)
    score_losses = compute_focal_loss(logits, _encode_one_hot(labels, logits.shape[-1]))
    score_losses = score_losses * (is_positive | (labels == BACKGROUND))
    score_loss = score_losses.sum() / is_positive.sum().clamp(min=1)

    yaw = boxes[..., 6:]
    targets = torch.cat([yaw.cos(), yaw.sin(), boxes[..., :2], boxes[..., 3:5].flip(-1).log()], -1)
    means, log_variances = predictions.chunk(2, dim=-1)
    errors = (targets - means) * is_positive[..., None]
    log_variances = log_variances.clamp(*LOG_VARIANCE_RANGE)
    nll = (errors**2 * (-log_variances).exp() + log_variances).sum(dim=-1) / 2
    box_losses = nll + calibration_weight * compute_calibration_loss(log_variances.exp(), errors)
    return score_loss + _PIXOR_BOX_WEIGHT * _average_losses(box_losses, is_positive)


def compute_close_up_loss(
    network: CloseUpNetwork, crops: CropBatch, calibration_weight: float
) -> Tensor:
    """Compute the proposal stage's centre heatmap loss plus the refinement stage's loss."""
    grids = to_signed(crops.images, network.score_head.weight)
    feature_maps, logit_maps = network.compute_proposals(grids)
    features, logits = flatten_cells(feature_maps), flatten_cells(logit_maps).float()
    proposals = network.proposal_head(features).float()
    centres = crops.cell_centres.expand(len(logits), -1, -1)
    labels, boxes, _ = crops.assign_targets(centres, crops.label_mask, _MIN_HALF_SIZE_M)
    gaussian = (-(((boxes[..., :2].norm(dim=-1) - 0.4).clamp(min=0) / 0.4) ** 2) / 2).exp()
    heatmap = gaussian * (labels >= 0)
    targets = _encode_one_hot(labels, network.class_count) * heatmap[..., None]
    loss = (compute_focal_loss(logits, targets) * (labels != IGNORED)).sum() / heatmap.sum().clamp(
        min=1
    )
    errors = proposals - torch.cat([boxes[..., :2], _to_unit_vectors(2 * boxes[..., 6])], dim=-1)
    loss = 3 * loss + _average_losses(errors.abs().sum(dim=-1), heatmap + 0.1 * (labels >= 0))

    with torch.no_grad():
        # The noise also selects objects that the proposal stage misses, and random background.
        priorities = rank_cells(logit_maps.float()) + torch.rand_like(heatmap) * (1 + 3 * heatmap)
        is_excluded = (labels == IGNORED) | (centres.abs().amax(dim=-1) > centres.max() - _BORDER_M)
        cells = (priorities - 1e4 * is_excluded).topk(_PROPOSALS_PER_CROP).indices
        selected = torch.arange(len(cells), device=cells.device)[:, None], cells
        proposals = _jitter_proposals(proposals[selected])
        origins = centres[selected] + proposals[..., :2]
        labels, boxes, _ = crops.assign_targets(
            origins, crops.label_mask[selected], _MIN_HALF_SIZE_M
        )
        labels = torch.where(is_excluded[selected], IGNORED, labels)
        boxes[..., :2] += proposals[..., :2]
    column_count = logit_maps.shape[-1]
    indices = torch.stack([cells // column_count, cells % column_count], dim=-1).int()
    rays, features = centres[selected] - crops.sensors_xy[:, None], features[selected]
    frames, embeddings = network.embed_proposals(grids, indices, rays, features, proposals)
    logits, outputs = (output.float() for output in network.predict_boxes(embeddings))
    with torch.autocast(logits.device.type, enabled=False):
        boxes = _to_local_frames(frames, boxes)
        return loss + _compute_refinement_loss(logits, outputs, labels, boxes, calibration_weight)


def _compute_refinement_loss(
    logits: Tensor, outputs: Tensor, labels: Tensor, boxes: Tensor, calibration_weight: float
) -> Tensor:
    is_positive, yaw = labels >= 0, boxes[..., 6]
    errors = _compute_box_errors(outputs, boxes) * is_positive[..., None]
    axis_losses = (outputs[..., layout.DOUBLE_YAW] - _to_unit_vectors(2 * yaw)).abs().sum(dim=-1)
    direction_logits = (outputs[..., layout.DIRECTION] * _to_unit_vectors(yaw)).sum(dim=-1)
    box_losses = (errors[..., :6].abs() * errors.new_tensor(_ERROR_WEIGHTS)).sum(dim=-1)
    box_losses = box_losses + 1.5 * axis_losses + 0.4 * functional.softplus(-direction_logits)

    iou = _approximate_bev_iou(errors.detach(), boxes)
    covariance_losses = _compute_covariance_loss(outputs, errors, calibration_weight)
    # The score target rises with IoU, which ranks well-localised boxes first.
    quality = (iou - _ZERO_SCORE_IOU) / (_FULL_SCORE_IOU - _ZERO_SCORE_IOU)
    targets = _encode_one_hot(labels, logits.shape[-1]) * quality.clamp(0, 1)[..., None]
    targets = torch.cat([targets, 1 - targets.sum(dim=-1, keepdim=True)], dim=-1)
    score_losses = -(targets * functional.pad(logits, (0, 1)).log_softmax(dim=-1)).sum(dim=-1)
    return (
        4 * _average_losses(score_losses, labels != IGNORED)
        + _average_losses(box_losses, is_positive)
        + 0.1 * _average_losses(covariance_losses, is_positive & (iou > _TRUE_POSITIVE_IOU))
    )


def _compute_covariance_loss(outputs: Tensor, errors: Tensor, calibration_weight: float) -> Tensor:
    """Compute the Gaussian NLL of detached errors, so variance cannot attenuate the box loss."""
    identity = torch.eye(7, dtype=outputs.dtype, device=outputs.device)
    identity = identity.expand(*outputs.shape[:-1], 7, 7)
    rows, columns = torch.tril_indices(7, 7, -1, device=outputs.device)
    decorrelation = identity.clone()
    decorrelation[..., rows, columns] = outputs[..., layout.COUPLING]
    log_stds = outputs[..., layout.LOG_STDDEV].clamp(*layout.LOG_STDDEV_RANGE)
    residuals = (decorrelation * errors.detach()[..., None, :]).sum(dim=-1)
    loss = ((residuals * (-log_stds).exp()) ** 2 / 2 + log_stds).sum(dim=-1)
    if calibration_weight:
        factor = torch.linalg.solve_triangular(decorrelation, identity, upper=False)
        variances = ((factor * log_stds.exp()[..., None, :]) ** 2).sum(dim=-1)
        loss = loss + calibration_weight * compute_calibration_loss(variances, errors)
    return loss


def _average_losses(losses: Tensor, weights: Tensor) -> Tensor:
    return (losses * weights).sum() / weights.sum().clamp(min=1)


def _encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Encode class indices; IGNORED and BACKGROUND give all zeros."""
    return (labels[..., None] == torch.arange(class_count, device=labels.device)).float()


def _to_unit_vectors(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def _jitter_proposals(proposals: Tensor) -> Tensor:
    """Add noise, since proposals are less accurate on new scans than on training scans."""
    noise = torch.randn_like(proposals) * torch.empty_like(proposals[..., :1]).exponential_()
    return proposals + 0.08 * noise


def _to_local_frames(frames: Tensor, boxes: Tensor) -> Tensor:
    axes = frames[..., 2:].unflatten(-1, (2, 2))
    vectors = boxes[..., :2] - frames[..., :2], _to_unit_vectors(boxes[..., 6])
    position, heading = ((axes * vector[..., None, :]).sum(dim=-1) for vector in vectors)
    return torch.cat([position, boxes[..., 2:6], heading[..., 1:].atan2(heading[..., :1])], dim=-1)


def _compute_box_errors(outputs: Tensor, boxes: Tensor) -> Tensor:
    """Compute errors (..., 7) in centre, log size and yaw, the order of the predicted variances."""
    axis = outputs[..., layout.DOUBLE_YAW].detach()
    yaw = axis[..., 1:].atan2(axis[..., :1]) / 2 - boxes[..., 6:]
    centre = outputs[..., layout.CENTRE] - boxes[..., :3]
    log_size = outputs[..., layout.LOG_SIZE] - boxes[..., 3:6].log()
    return torch.cat([centre, log_size, (yaw + torch.pi / 2) % torch.pi - torch.pi / 2], dim=-1)


def _approximate_bev_iou(errors: Tensor, boxes: Tensor) -> Tensor:
    """Compute IoU as if each prediction were axis-aligned with its label, less a yaw penalty."""
    (cos, sin), (x, y) = _to_unit_vectors(boxes[..., 6]).unbind(-1), errors[..., :2].unbind(-1)
    offset = torch.stack([x * cos + y * sin, y * cos - x * sin], dim=-1).abs()
    true_size, yaw_error = boxes[..., 3:5], errors[..., 6]
    size = true_size * errors[..., 3:5].clamp(max=5).exp()
    overlap = ((size + true_size) / 2 - offset).clamp(min=0)
    intersection = torch.minimum(overlap, torch.minimum(size, true_size)).prod(dim=-1)
    iou = intersection / (size.prod(dim=-1) + true_size.prod(dim=-1) - intersection)
    elongation = 1 - true_size.amin(dim=-1) / true_size.amax(dim=-1)
    return iou * (1 - elongation * yaw_error.sin().abs()) * (1 - 0.2 * (2 * yaw_error).sin().abs())
