import torch

from lsm.training import soap
from lsm.training.soap import Soap


def descend(make_optimizer, steps):
    """Fit a linear map to inputs whose scales span two decades along directions that are not the axes."""
    torch.manual_seed(0)
    inputs = torch.randn(200, 6).double() * torch.logspace(0, -2, 6) @ torch.linalg.qr(torch.randn(6, 6).double()).Q
    truth, weight = torch.randn(3, 6).double(), torch.zeros(3, 6, dtype=torch.float64, requires_grad=True)
    optimizer = make_optimizer([weight])
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / steps)
        optimizer.zero_grad()
        (inputs @ (weight - truth).T).square().sum().backward()
        optimizer.step()
    return weight.detach(), truth


def adam(weights):
    return torch.optim.Adam(weights, betas=(soap.MOMENTUM, soap.MEMORY))


def test_it_is_adam_until_the_first_change_of_basis():
    torch.testing.assert_close(
        descend(lambda weights: Soap(weights, 0.05), 25)[0], descend(adam, 25)[0], atol=1e-6, rtol=0
    )


def test_it_solves_an_ill_conditioned_problem_that_adam_does_not(monkeypatch):
    monkeypatch.setattr("lsm.training.soap.MEMORY", 0.95)
    soap_error, adam_error = (torch.dist(*descend(make, 600)) for make in (lambda weights: Soap(weights, 0.05), adam))

    assert soap_error < 0.05 * adam_error
