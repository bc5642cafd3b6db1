import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from support import LinearProblem

from dubiety import DubietyError, plots
from dubiety.methods import Laplace


def test_the_band_shows_the_interval_and_the_doubt_in_order_of_x():
    problem = LinearProblem()
    p, x = problem.fit(Laplace(epochs=5)).predict(problem.x), problem.x[:, 0]
    ax = plots.band(p, x, Figure().subplots(), level=0.8)
    np.testing.assert_allclose(ax.lines[0].get_data(), [x.sort().values, p.mean[x.argsort()]])
    for area, std in zip(ax.collections, (p.std, p.epistemic_std), strict=True):
        corners = area.get_paths()[0].vertices
        ends = np.unique(corners[corners[:, 0] == x[0].item(), 1])
        expected = p.mean[0] + 1.28155 * std[0] * torch.tensor([-1, 1])
        np.testing.assert_allclose(ends, expected, atol=1e-4)
    with pytest.raises(DubietyError, match="one number for each"):
        plots.band(p, problem.x, ax)
