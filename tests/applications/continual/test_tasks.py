import copy

import numpy as np
import pytest
import torch
from torch import nn

from memorable import MemorableNet, MemorablePast
from memorable.applications.continual import penalty, tasks
from memorable.applications.draws import in_turns
from tests.applications.continual.cases import blobs, rows, small_net


def learner(size, net=None, **params):
    net = net or small_net(hidden_layer_sizes=(32,), max_epochs=150, standardize=False)
    return MemorablePast(net, memory_size=size, random_state=0, **params)


def flat(module):
    return torch.cat([each.detach().flatten() for each in module.parameters()]).numpy()


def jacobian(module, X):
    """(n, C, P) by plain autograd, in the order of ``flat``."""
    weights = list(module.parameters())
    return np.array(
        [
            [
                torch.cat([g.flatten() for g in torch.autograd.grad(f, weights, retain_graph=True)])
                for f in row
            ]
            for row in module(torch.tensor(X))
        ]
    )


def softmax_and_curvature(latent, head):
    p = np.exp(latent) * head
    p /= p.sum(1, keepdims=True)
    return p, p[:, :, None] * (np.eye(p.shape[1]) - p[:, None, :])


def logits(module, X):
    return module(torch.tensor(X)).detach().numpy()


@pytest.fixture
def penalties(monkeypatch):
    """The extra term that each task was trained with."""
    seen, carry_on = [], tasks.carry_on

    def spy(*args, extra, **kwargs):
        seen.append(extra)
        return carry_on(*args, extra=extra, **kwargs)

    monkeypatch.setattr(tasks, "carry_on", spy)
    return seen


def mixed_layers():
    """A convolution, a normalisation, and linear layers with and without a bias."""
    layers = [nn.Unflatten(1, (1, 1, 3)), nn.Conv2d(1, 2, (1, 2)), nn.Flatten(), nn.LayerNorm(4)]
    return nn.Sequential(*layers, nn.Linear(4, 3, bias=False), nn.Tanh(), nn.Linear(3, 4)).double()


@pytest.mark.parametrize("multi_head", [False, True])
@pytest.mark.parametrize("hold", ["latent", "mean"])
def test_the_penalty_is_the_formula(hold, multi_head, penalties, monkeypatch):
    monkeypatch.setattr(penalty, "_OUTPUTS_AT_ONCE", 3)
    tau, anchor, delta = 3.0, 0.7, 2.0
    net = MemorableNet(mixed_layers, prior_precision=delta, max_epochs=5)
    past = learner(12, net, tau=tau, anchor=anchor, hold=hold, multi_head=multi_head)
    diagonal, modules, heads = 0, [], []
    for task in range(2):
        X, y = rows("labels", 15, seed=task)
        weight = 1.0 + np.arange(15) % 3
        past.partial_fit(X, y + task, classes=range(4), sample_weight=weight)
        modules.append(copy.deepcopy(past.module_))
        heads.append(np.isin(range(4), y + task) | (not multi_head))
        _, curvature = softmax_and_curvature(logits(modules[-1], X), heads[-1])
        J = jacobian(modules[-1], X)
        diagonal += np.einsum("n,ncp,ncd,ndp->p", weight, J, curvature, J)
    kept, last = past.memory_, modules[-1]
    moved = past.partial_fit(*rows("labels", 15, seed=2)).module_

    change = flat(moved) - flat(last)
    expected = (delta + anchor * diagonal) @ change**2 / 2 - delta * flat(moved) @ flat(moved) / 2
    for task, head in enumerate(heads):
        X = kept.X[kept.batch == task]
        before, after = logits(modules[task], X), logits(moved, X)
        if hold == "mean":
            p, readout = softmax_and_curvature(before, head)
            d = softmax_and_curvature(after, head)[0] - p
        else:
            readout = np.diag(head) - np.outer(head, head) / head.sum()
            d = (after - before) @ readout
        G = readout @ jacobian(last, X)
        for c in np.flatnonzero(head):
            K = G[:, c] / (diagonal + delta) @ G[:, c].T
            ridge = penalty.RIDGE[hold] * K.diagonal().mean()
            K += (ridge + penalty.PROBABILITY_FLOOR * (hold == "mean")) * np.eye(len(X))
            expected += tau / 2 * d[:, c] @ np.linalg.solve(K, d[:, c])
    assert penalties[0] is None
    assert penalties[2](moved).item() == pytest.approx(expected, rel=1e-7)


def test_steps_that_take_one_pack_each_average_to_the_whole_penalty(penalties, monkeypatch):
    monkeypatch.setattr(penalty, "PACK_ROWS", 4)
    past = learner(12, small_net(max_epochs=3)).fit(*rows("labels", 30))
    for size in (-1, 10):
        moved = copy.deepcopy(past).set_params(estimator__batch_size=size)
        moved.partial_fit(*rows("labels", 30, seed=1))
    whole, by_step = penalties[1](moved.module_), [penalties[2](moved.module_) for _ in range(3)]
    assert len({value.item() for value in by_step}) == 3
    assert sum(by_step).item() / 3 == pytest.approx(whole.item())


def test_a_sample_of_a_large_task_estimates_its_curvature(monkeypatch):
    def diagonal():
        past = learner(5, small_net()).fit(*rows("labels", 250))
        return np.concatenate([block.flatten() for block in past._state.gauss_newton])

    exact = diagonal()
    monkeypatch.setattr(tasks, "CURVATURE_ROWS", 100)
    assert 0 < np.abs(diagonal() - exact).sum() < 0.2 * exact.sum()


@pytest.mark.parametrize(("hold", "tau", "n_tasks"), [("latent", 100, 3), ("mean", 1, 2)])
def test_the_memory_keeps_what_plain_training_forgets(hold, tau, n_tasks):
    def accuracies(past):
        for task in range(n_tasks):
            past.set_params(estimator__max_epochs=400).partial_fit(*blobs(task))
        return [past.score(*blobs(task, seed=1)) for task in range(n_tasks)]

    assert min(accuracies(learner(30, hold=hold, anchor=0, tau=tau))) > 0.9
    assert min(accuracies(learner(0, anchor=0))) < 0.6


def test_the_anchor_holds_the_weights():
    def forgetting(anchor):
        # No hidden layer: a unit that is silent on a task has no curvature there, and stays free.
        net = small_net(hidden_layer_sizes=(), max_epochs=150, standardize=False)
        past = learner(0, net, anchor=anchor).fit(*blobs(0))
        return 1 - past.partial_fit(*blobs(1)).score(*blobs(0))

    assert forgetting(1e4) < 0.05 < 0.3 < forgetting(0)


@pytest.mark.parametrize("multi_head", [False, True])
def test_tasks_may_bring_new_classes(multi_head):
    past, names = learner(24, multi_head=multi_head), np.array(list("abcdef"))
    for task in range(3):
        X, y = blobs(task)
        past.partial_fit(X, names[y + 2 * task], classes=names)
    for task in range(3):
        X, y = blobs(task, seed=1)
        own = names[2 * task : 2 * task + 2] if multi_head else None
        assert past.score(X, names[y + 2 * task], classes=own) > 0.85


def test_a_head_is_left_alone_by_other_tasks():
    net = small_net(optimizer=torch.optim.SGD, lr=0.5)  # Adam would magnify a rounding error
    past = learner(0, net, multi_head=True).partial_fit(*blobs(0), classes=range(4))
    before = past.module_[-1].weight.detach().numpy()
    X, y = blobs(1)
    after = past.partial_fit(X, y + 2).module_[-1].weight.detach().numpy()
    np.testing.assert_allclose(after[:2], before[:2], atol=1e-6)
    assert np.abs(after[2:] - before[2:]).max() > 0.1


def test_the_rows_of_highest_lambda_are_kept_for_each_class_and_task():
    past, ranked = learner(12, small_net()), []
    for task in range(3):
        X, y = blobs(task)
        p = past.partial_fit(X, y).predict_proba(X)
        order = np.argsort(-p[:, 0] * p[:, 1], kind="stable")
        ranked += [60 * task + order[y[order] == label] for label in (0, 1)]
        expected = np.concatenate([each[: 6 // (task + 1)] for each in ranked])
        assert sorted(past.memory_.position) == sorted(expected)
    np.testing.assert_array_equal(past.memory_.batch, past.memory_.position // 60)
    np.testing.assert_allclose(
        past.memory_.target[-4:], past.decision_function(past.memory_.X[-4:])
    )


def test_leverage_is_that_of_the_diagonal_posterior():
    X, y = rows("labels", 20)
    past = learner(3, MemorableNet(mixed_layers, max_epochs=5), criterion="leverage")
    past.partial_fit(X, y, classes=range(4))
    J, (_, curvature) = jacobian(past.module_, X), softmax_and_curvature(logits(past.module_, X), 1)
    shares = np.einsum("ncp,ncd,ndp->np", J, curvature, J)
    leverage = shares @ (1 / (shares.sum(0) + 1))
    expected = [np.where(y == label, leverage, 0).argmax() for label in range(3)]
    assert sorted(past.memory_.position) == sorted(expected)


def test_what_a_small_group_cannot_use_goes_to_the_others():
    groups = np.array([2, 2, 2, 2, 0, 1, 1, 1])
    assert in_turns(groups).tolist() == [0, 4, 5, 1, 6, 2, 7, 3]


def test_the_memory_never_exceeds_its_size_even_with_more_tasks_than_rows():
    past = learner(2, small_net(max_epochs=2))
    for task in range(4):
        assert len(past.partial_fit(*blobs(task)).memory_.y) == 2
    assert past.memory_.batch.tolist() == [0, 1]
    assert len(past.set_params(memory_size=9).partial_fit(*blobs(4)).memory_.y) == 9


@pytest.mark.parametrize("likelihood", ["gaussian", "poisson"])
def test_a_regressor_keeps_its_first_task(likelihood):
    X = np.linspace(0, 2, 80)[:, None]
    y = 20 + 15 * np.sin(3 * X[:, 0])

    def error(size):
        past = learner(size, small_net(likelihood=likelihood, max_epochs=150), anchor=0)
        past.partial_fit(X[:40], y[:40]).partial_fit(X[40:], y[40:])
        assert past.criterion_ == ("leverage" if likelihood == "gaussian" else "lambda")
        return np.abs(past.predict(X[:40]) - y[:40]).mean()

    assert error(30) < error(0) / 3


def test_the_memory_is_read_without_dropout_or_batch_statistics(penalties):
    def module():
        return nn.Sequential(nn.Linear(2, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2))

    past = learner(10, MemorableNet(module, max_epochs=3, prior_precision=1e-9)).fit(*blobs(0))
    unmoved = copy.deepcopy(past.module_).train()
    past.partial_fit(*blobs(1))
    assert penalties[1](unmoved).item() == pytest.approx(0, abs=1e-6)
    assert all(each.training for each in unmoved.modules())
    assert torch.equal(unmoved[1].num_batches_tracked, torch.tensor(3))


def test_tokens_stay_integers():
    def module():
        return nn.Sequential(nn.Embedding(8, 4), nn.Flatten(), nn.Linear(4, 2))

    X, y = np.arange(8).repeat(4)[:, None], np.arange(8).repeat(4) % 2
    past = learner(8, MemorableNet(module, max_epochs=60, lr=0.1, prior_precision=0.1))
    assert past.partial_fit(X[:16], y[:16]).partial_fit(X[16:], y[16:]).score(X, y) == 1
    with pytest.raises(ValueError, match="integer tokens"):
        past.predict(X + 0.5)
