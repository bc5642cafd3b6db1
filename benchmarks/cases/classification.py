"""The default classifier's log-loss over five folds, beside scikit-learn's."""

import warnings

from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import harness
from dubiety import BayesianClassifier


def run(options: harness.Options) -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    perceptron = make_pipeline(StandardScaler(), MLPClassifier(max_iter=1000, random_state=0))
    trees = HistGradientBoostingClassifier(random_state=0)
    search = {"scoring": "neg_log_loss", "cv": 3}
    models = {
        "dubiety": BayesianClassifier(),
        "MLP": perceptron,
        "MLP, tuned": GridSearchCV(perceptron, {"mlpclassifier__alpha": [1e-4, 0.1, 1]}, **search),
        "boosting": trees,
        "boosting, tuned": GridSearchCV(trees, {"l2_regularization": [0, 1, 10]}, **search),
    }
    harness.header("set", *models)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for name in options.sets or ("digits", "breast_cancer", "wine"):
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        losses = (
            -cross_val_score(m, x, y, cv=folds, scoring="neg_log_loss") for m in models.values()
        )
        harness.row([name, *(harness.estimate(loss, 3) for loss in losses)])
