import os
import subprocess
import sys

import pytest

FITS = """
import numpy as np, dubiety
rng = np.random.default_rng(0)
x = rng.normal(size=(300, 2))
y = np.exp(x[:, 0] + rng.normal(size=300))
for method in ("auto", dubiety.methods.NUTS(warmup=20, draws=20)):
    model = dubiety.BayesianRegressor(method, 6, "quick", activation="tanh").fit(x, y)
    print(model.predict(x[:3]).tolist(), model.predict_interval(x[:3])[0].tolist())
"""


@pytest.mark.slow
def test_the_process_that_compiles_gets_the_same_results_as_later_ones(tmp_path):
    command, env = [sys.executable, "-c", FITS], os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, later = (subprocess.check_output(command, env=env) for _ in range(2))
    assert first == later
