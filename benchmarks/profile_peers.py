"""One layer's top eigenvalue by each peer, and the ladders of settings to try, cheapest first.

Each is called with all other layers frozen, so that none computes more than its block.
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from curvlinops import HessianLinearOperator
from hessian_eigenthings import HessianOperator, lanczos
from pyhessian import hessian
from scipy.sparse.linalg import eigsh


def with_pyhessian(model, batch, tol):
    """Power iteration on a kept graph, until the value changes by less than `tol`."""
    solver = hessian(model, F.cross_entropy, data=batch, cuda=False)
    value = solver.eigenvalues(maxIter=100, tol=tol)[0][0]
    model.zero_grad()
    return value


def with_eigenthings(model, batch, steps, method):
    operator = HessianOperator(model, [batch], lambda m, b: F.cross_entropy(m(b[0]), b[1]), method=method)
    return lanczos(operator, k=1, max_iter=steps, which="LA", seed=0).eigenvalues.item()


def with_curvlinops(model, batch, ncv, tol):
    """ARPACK, as its documentation has it, without the check for determinism."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    operator = HessianLinearOperator(
        model, torch.nn.CrossEntropyLoss(), parameters, [batch], check_deterministic=False
    ).to_scipy(np.float32)
    start = np.random.default_rng(0).standard_normal(operator.shape[0], dtype=np.float32)
    return float(eigsh(operator, k=1, which="LA", ncv=ncv, tol=tol, v0=start, return_eigenvectors=False)[0])


_STEPS = (*range(3, 17), 18, 20, 25, 30)


def eigenthings_ladder(method, fewest_steps=0):
    return [partial(with_eigenthings, steps=n, method=method) for n in _STEPS if n >= fewest_steps]


def curvlinops_ladder(fewest_steps):
    """With tol=1, ARPACK stops after its first ncv steps."""
    return [partial(with_curvlinops, ncv=n, tol=1) for n in _STEPS if n >= fewest_steps]


PYHESSIAN = [
    partial(with_pyhessian, tol=tol) for tol in (0.1, 0.05, 0.02, 0.01, 5e-3, 2e-3, 1e-3, 1e-4, 1e-5)
]
CURVLINOPS_BY_TOLERANCE = [partial(with_curvlinops, ncv=4, tol=tol) for tol in (0.2, 0.1, 0.05, 0.02, 0.01)]
