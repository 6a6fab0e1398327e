"""CaPE, early stopping and the estimators of empirical probability."""

import numpy as np
import pytest

from calib_perception.errors import InputError
from calib_perception.training.empirical import Bins, Kernel

torch = pytest.importorskip("torch")

from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

from calib_perception.training.cape import cape, early_stop, predict  # noqa: E402


def build_loader(sample_count, seed=0, labels=None, **options):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(sample_count, 1, generator=generator)
    sampled = torch.rand(sample_count, generator=generator) < inputs[:, 0].sigmoid()
    return DataLoader(TensorDataset(inputs, sampled if labels is None else labels), 250, **options)


def build_linear_model(slope):
    model = torch.nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.tensor([[slope]]), "bias": torch.zeros(1)})
    return model


def test_bins_return_the_mean_label_per_quantile(rng):
    predictions, labels = rng.random(200), rng.random(200) < 0.3
    order = np.argsort(predictions)
    expected = labels[order].reshape(5, 40).mean(axis=1).repeat(40)
    assert Bins(5)(predictions, labels)(predictions[order]) == pytest.approx(expected)


def test_kernel_matches_the_dense_weighted_mean(rng):
    predictions, labels = np.sort(rng.random(80)), rng.random(80) < 0.5
    is_neighbour = np.abs(np.arange(80)[:, None] - np.arange(80)) <= 7
    weights = is_neighbour * np.exp(-((predictions[:, None] - predictions) ** 2) / (2 * 0.03**2))
    shuffled = rng.permutation(80)
    curve = Kernel(0.03, 7)(predictions[shuffled], labels[shuffled])
    assert curve(predictions) == pytest.approx(weights @ labels / weights.sum(axis=1))


@pytest.mark.parametrize("estimator", [Bins(), Kernel()])
def test_tied_predictions_get_one_probability(estimator):
    curve = estimator(np.full(400, 0.9), np.arange(400) < 100)
    assert curve(np.array([0.0, 0.9, 1.0])) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("estimator", [Bins(), Kernel()])
def test_empirical_targets_correct_overconfidence_with_a_shuffled_loader(estimator):
    torch.manual_seed(0)
    model, training = build_linear_model(4.0), build_loader(2000, shuffle=True)
    optimiser = torch.optim.SGD(model.parameters(), 1.0)
    cape(model, training, build_loader(2000, 1), estimator, optimiser=optimiser, every=1, epochs=12)
    assert model.weight.item() == pytest.approx(1, abs=0.2)


def test_cape_uses_empirical_targets_every_third_epoch():
    call_epochs, epochs = [], []

    def record_call(predictions, labels):
        call_epochs.append(len(epochs))
        return Bins()(predictions, labels)

    loader = build_loader(200)
    cape(
        build_linear_model(1.0),
        loader,
        loader,
        record_call,
        epochs=7,
        after_epoch=lambda: epochs.append(1),
    )
    assert call_epochs == [0, 3, 6]


@pytest.mark.parametrize("train", [early_stop, cape])
def test_training_restores_the_weights_of_the_lowest_validation_loss(train):
    model, training = build_linear_model(1.0), build_loader(200, labels=torch.ones(200))
    optimiser = torch.optim.SGD(model.parameters(), 1.0)
    losses = train(model, training, build_loader(500, 1), optimiser=optimiser, epochs=5)
    probabilities, labels = predict(model, build_loader(500, 1))
    assert losses[-1] > losses[0] == min(losses)
    assert -np.log(np.where(labels, probabilities, 1 - probabilities)).mean() == pytest.approx(
        losses[0]
    )


@pytest.mark.parametrize(
    ("build_training", "estimator", "message"),
    [
        (lambda: build_loader(200, labels=torch.full((200,), 2)), Bins(), "label=2 must be 0 or 1"),
        (lambda: build_loader(200, labels=torch.full((200,), np.nan)), Bins(), "label=nan"),
        (lambda: build_loader(200, labels=torch.ones(200, 2)), Bins(), "one logit per label"),
        (
            lambda: build_loader(99),
            Bins(),
            r"count=10\) needs at least 100 training samples, got 99",
        ),
        (lambda: build_loader(100), Kernel(), r"neighbours=100\) needs at least 101"),
        (lambda: iter(build_loader(200)), Bins(), "exhausted iterator"),
    ],
)
def test_cape_rejects_invalid_data_and_restores_the_weights(build_training, estimator, message):
    model = build_linear_model(3.0)
    with pytest.raises(InputError, match=message):
        cape(model, build_training(), build_loader(50), estimator)
    assert model.weight.item() == 3
