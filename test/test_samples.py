import numpy as np
import pytest
from factories import make_car_box, make_detections
from scipy.stats import entropy

from calib_perception.messages.objects import decode_objects, encode_objects
from calib_perception.samples import compute_sample_statistics


@pytest.fixture
def sampled(rng):
    return (
        rng.dirichlet(np.ones(4), (2, 16)),
        rng.normal(0, 0.1, (2, 16, 7)),
        np.array([make_car_box(), make_car_box(20)]),
    )


def test_entropy_and_mutual_information_agree_with_scipy(sampled):
    with_background, box_offsets, boxes = sampled
    samples, means = (
        compute_sample_statistics(with_background[..., :3], box_offsets, boxes),
        with_background.mean(1),
    )
    assert samples.entropy == pytest.approx(entropy(means, axis=1))
    divergence_from_the_mean = entropy(with_background, means[:, None], axis=2).mean(axis=1)
    assert samples.mutual_information == pytest.approx(divergence_from_the_mean)


def test_box_spread_is_relative_to_size(sampled):
    classes, box_offsets, boxes = sampled
    scale = [2] * 6 + [1]
    small, large = (
        compute_sample_statistics(classes[..., :3], box_offsets * factor, boxes * factor)
        for factor in (1, scale)
    )
    assert large.box_spread == pytest.approx(small.box_spread)
    assert large.box_deviations == pytest.approx(small.box_deviations * scale)


def test_one_sample_gives_no_statistics(sampled):
    classes, box_offsets, boxes = sampled
    assert compute_sample_statistics(classes[:, :1, :3], box_offsets[:, :1], boxes) is None


def test_statistics_keep_their_rows_through_sorting_and_encoding(sampled):
    classes, box_offsets, boxes = sampled
    samples = compute_sample_statistics(classes[..., :3], box_offsets, boxes)
    received = decode_objects(
        encode_objects(make_detections(boxes, [0.2, 0.9], samples=samples).sort_by_score())
    )
    for name, column in vars(samples).items():
        assert np.array_equal(
            getattr(received.samples, name), None if column is None else column[::-1]
        )
