"""The Mask R-CNN detector, with random weights, which need no download."""

import numpy as np
import pytest
from factories import HEADER, make_image_message, read_payloads, write_bag

from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.objects import decode_objects
from calib_perception.pipeline import CameraPipeline
from calib_perception.sensors.image import Picture
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.groups import CameraSettings

torchvision = pytest.importorskip("torchvision")

import torch  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

from calib_perception.camera.masks import aggregate_masks  # noqa: E402
from calib_perception.camera.networks.mask_rcnn import (  # noqa: E402
    DropoutMaskRcnn,
    build_mask_rcnn,
    read_state_dict,
)

SHORT_SIDE = 96
OPTIONS = {"network": "mask_rcnn", "runtime": "cpu", "calibration": "none"}
OPTIONS |= {"mask_rcnn.short_side": SHORT_SIDE, "mask_rcnn.classes": "Person, dog"}


@pytest.fixture(scope="module")
def reference(portrait):
    """torchvision's model, with warmed-up batch norms and logits scaled to give detections."""
    torch.manual_seed(0)
    network = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, num_classes=3, min_size=SHORT_SIDE, max_size=160
    ).requires_grad_(False)
    for _ in range(30):
        network.backbone(torch.randn(1, 3, 128, 96))
    network.roi_heads.box_predictor.cls_score.weight *= 6
    network.roi_heads.box_predictor.cls_score.bias[0] += 4
    return network.eval()


@pytest.fixture(scope="module")
def checkpoint(reference, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "custom.pth"
    weights = {f"module.{name}": tensor for name, tensor in reference.state_dict().items()}
    torch.save({"epoch": 3, "model": weights}, path)
    return path


def create_settings(checkpoint, **changes):
    return replace_settings(CameraSettings(), OPTIONS | {"model": str(checkpoint)} | changes)


def test_network_without_dropout_matches_torchvision(reference, checkpoint, portrait):
    (expected,) = reference([torchvision.transforms.functional.to_tensor(portrait)])
    module = build_mask_rcnn(read_state_dict(checkpoint), SHORT_SIDE, is_coco=False)
    network = DropoutMaskRcnn(module, 0.0, torch.device("cpu"))
    probabilities, corners = network.sample_boxes(proposals := network.compute_proposals(portrait))
    corners = corners.clip(0, portrait.size * 2)
    assert len(expected["scores"]) > 3
    top_ten = (tensor[:10].numpy() for tensor in expected.values())
    for box, label, score, mask in zip(*top_ten, strict=True):
        index = np.abs(corners[:, 0, label] - box).max(axis=1).argmin()
        assert corners[index, :, label] == pytest.approx(np.tile(box, (16, 1)), abs=0.05)
        assert probabilities[index, :, label] == pytest.approx(score, abs=1e-3)
        (roi_mask,) = network.predict_masks(proposals, box[None], np.array([label]))
        paste = torchvision.models.detection.roi_heads.paste_masks_in_image
        pasted = paste(
            torch.tensor(roi_mask)[None, None], torch.tensor(box)[None], portrait.size[::-1]
        )
        assert np.abs(pasted[0].numpy() - mask).mean() < 1e-3


def test_pasted_mask_matches_torchvision(rng):
    roi_mask, box = np.kron(rng.random((4, 4)), np.ones((7, 7))), np.array([[40.0, 90, 330, 500]])
    paste = torchvision.models.detection.roi_heads.paste_masks_in_image
    expected = paste(torch.tensor(roi_mask)[None, None], torch.tensor(box), (600, 512))[
        0, 0
    ].numpy()
    actual = aggregate_masks(roi_mask[None], box, (512, 600))
    assert (actual.left, actual.top) == (40, 90)
    assert np.abs(actual.probability / 255 - expected[90:500, 40:330]).mean() < 0.01


def test_replay_publishes_samples_and_masks_from_one_backbone_pass(
    command, checkpoint, portrait, tmp_path, monkeypatch
):
    monkeypatch.setattr("calib_perception.camera.masks._MAX_INSTANCES", 4)
    monkeypatch.setattr("calib_perception.camera.masks._MAX_COMPARED_INSTANCES", 20)
    passes, backbone = [], torchvision.models.detection.backbone_utils.BackboneWithFPN
    forward = backbone.forward
    monkeypatch.setattr(backbone, "forward", lambda *args: passes.append(1) or forward(*args))
    bag = write_bag(tmp_path / "in", [make_image_message(portrait, "/cam/raw")] * 2)
    parameters = OPTIONS | {"model": checkpoint}
    options = [f"-pcamera_detector.{name}:={value}" for name, value in parameters.items()]
    command("replay", bag, *options, "-o", tmp_path / "out")

    first, second = read_payloads(tmp_path / "out/bag", topics.CAMERA_OBJECTS)
    detections = decode_objects(first)
    masks = cdr.decode_message(
        read_payloads(tmp_path / "out/bag", "/camera/masks")[0], cdr.MASKS
    ).masks
    assert (first, len(passes), detections.model_classes) == (second, 2, ("person", "dog"))
    assert len(masks) == len(detections) == 4
    assert (
        detections.samples.class_spread.min()
        > 0
        < np.linalg.eigvalsh(detections.raw_covariances).min()
    )
    assert detections.covariances is None
    for mask, uncertainty in zip(masks, detections.samples.mask_uncertainty, strict=True):
        assert len(mask.probability) == len(mask.deviation) == mask.width * mask.height
        assert 0 < uncertainty == pytest.approx(mask.deviation.sum() / mask.probability.sum())


def test_model_id_ignores_the_file_format_and_empty_output_is_valid(
    reference, checkpoint, portrait, tmp_path
):
    weights = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    save_file(weights, tmp_path / "same.safetensors")
    weights["roi_heads.box_predictor.cls_score.bias"][0] = 1e3
    save_file(weights, tmp_path / "background_only.safetensors")
    paths = checkpoint, tmp_path / "same.safetensors", tmp_path / "background_only.safetensors"
    first, same, background_only = (CameraPipeline(create_settings(path)) for path in paths)
    assert first.detector.model_id == same.detector.model_id != background_only.detector.model_id
    assert background_only.process(Picture(HEADER, portrait)).boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask_rcnn.classes": ""}, "classes='' must name each of the checkpoint's 2 classes"),
        ({"runtime": "tensorrt"}, "does not support runtime=tensorrt"),
        ({"calibration": ""}, "fit a map with `calibrate`"),
        ({"model": __file__}, "as a file of tensors"),
    ],
)
def test_invalid_settings_are_rejected(checkpoint, changes, message):
    with pytest.raises(InputError, match=message):
        CameraPipeline(create_settings(checkpoint, **changes))


def test_loading_a_checkpoint_executes_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"model": Payload()}, tmp_path / "bad.pth")
    with pytest.raises(InputError, match="as a file of tensors"):
        read_state_dict(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()
