"""The k-NN and linear heads on made-up features, held to a plain loop and to scikit-learn."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from benchbench._eval.probes import knn, linear


def clusters(count, classes=8, width=24, spread=2.5):
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(classes, width, generator=generator)
    labels = torch.randint(classes, [count], generator=generator)
    features = centres[labels] + spread * torch.randn(count, width, generator=generator)
    return features * torch.linspace(0.2, 3, width) + 1, labels


def plain_votes(query, bank, labels, k=20):
    cosines = bank @ query / np.linalg.norm(bank, axis=1) / np.linalg.norm(query)
    votes = Counter()
    for place in np.argsort(-cosines)[:k]:
        votes[int(labels[place])] += math.exp(cosines[place] / 0.07)
    return votes


def test_one_neighbour_at_090_beats_two_at_085():
    bank = torch.tensor([[cosine, math.sqrt(1 - cosine**2)] for cosine in (0.9, 0.85, 0.85, 0.8)])
    logits = knn.Neighbours(bank, torch.tensor([1, 0, 0, 0]), 2, k=3)(torch.tensor([[5.0, 0.0]]))
    assert logits.softmax(1)[0, 1].item() == pytest.approx(0.5053, abs=5e-5)


@pytest.mark.parametrize("at_once", [1 << 25, 100 * 37])
def test_classes_rank_by_a_plain_loops_votes_in_chunks_of_any_size(monkeypatch, at_once):
    monkeypatch.setattr(knn, "_SIMILARITIES_AT_ONCE", at_once)
    features, labels = clusters(700)
    logits = knn.Neighbours(features[100:].clone(), labels[100:], 9, k=20)(features[:100])
    for query, row in zip(features[:100].double().numpy(), logits, strict=True):
        votes = plain_votes(query, features[100:].double().numpy(), labels[100:])
        ranked = row.argsort(descending=True).tolist()
        assert ranked[: len(votes)] == [label for label, _ in votes.most_common()]
        assert row.softmax(0).max().item() == pytest.approx(max(votes.values()) / votes.total(), abs=5e-3)
        assert (ranked[-1], len(row.unique())) == (8, 9)  # The bank lacks class 8, and no others tie.


def test_a_unanimous_vote_has_a_gradient_that_overturns_it():
    features, labels = clusters(400, spread=0.1)
    head, query = knn.Neighbours(features[1:].clone(), labels[1:], 8, k=20), features[:1].clone()
    assert set(plain_votes(query[0].numpy(), features[1:].numpy(), labels[1:])) == {labels[0].item()}
    for _ in range(20):
        loss = torch.nn.functional.cross_entropy(head(query.requires_grad_()), labels[:1])
        query = query.detach() + 0.2 * torch.autograd.grad(loss, query)[0].sign()
    assert head(query).argmax() != labels[0]


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_the_linear_head_is_scikit_learns_at_the_c_of_least_held_out_loss(monkeypatch, scale):
    monkeypatch.setattr(linear, "_VALUES_AT_ONCE", 24 * 700)
    features, labels = clusters(6000)
    features, test, labels, truth = (
        features[:2000] * scale,
        features[2000:] * scale,
        labels[:2000],
        labels[2000:],
    )
    weight, bias, c = linear.fit_linear(features, labels, 9)
    ours = (test @ weight.T + bias).softmax(1)

    def theirs(c, rows):
        model = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-10)
        return model.fit(features[rows].double().numpy(), labels[rows].numpy())

    expected = theirs(c, slice(None)).predict_proba(test.double().numpy())
    assert np.abs(ours[:, :8].numpy() - expected).max() < 5e-3
    assert (ours.argmax(1) == truth).double().mean() == pytest.approx(
        (expected.argmax(1) == truth.numpy()).mean(), abs=0.005
    )
    held_out = np.zeros(len(labels), bool)
    for rows in (np.flatnonzero(labels == label) for label in range(8)):
        held_out[rows[: math.ceil(len(rows) / 10)]] = True
    losses = [
        log_loss(
            labels[held_out], theirs(other, ~held_out).predict_proba(features[held_out].double().numpy())
        )
        for other in (c / 10, c / 10**0.5, c, c * 10**0.5, c * 10)
    ]
    assert np.argmin(losses) == 2


def test_labels_that_are_noise_get_a_strong_penalty():
    features, labels = clusters(600, width=200)
    assert linear.fit_linear(features, labels.flip(0), 8).c < linear.fit_linear(features, labels, 8).c / 10


def test_one_image_of_each_class_is_enough():
    weight, bias, c = linear.fit_linear(torch.eye(3), torch.tensor([2, 0, 1]), 3)
    assert ((weight.T + bias).argmax(1).tolist(), c) == ([2, 0, 1], 1)
