"""How baselines learn from their features. Each gives held-out outputs, fold after fold."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.sparse import csr_array, hstack

from interp.probing.methods import linear_fits
from interp.probing.splits import Split
from interp.probing.targets import Targets
from interp.probing.tasks import Rows, Task
from probes.tuning import PENALTIES

Features = Float[np.ndarray, "row feature"]
_N_TREES = 60
_MAX_TREE_ROWS = 20_000
_MAX_TREE_VALUES = 200_000
"""Leaves times outputs, in one tree."""
_MAX_NGRAMS = 200_000
_ALPHAS = (0.03, 0.3, 3.0)
_WORD = r"\w+|[^\w\s]"


def constant(task: Task) -> Targets:
    """The class that is most often a good answer in training, or the training mean."""
    return torch.cat([best_constant(task, fold.train, len(fold.test)) for fold in task.folds])


def best_constant(task: Task, rows: Rows, n_outputs: int) -> Targets:
    y = task.y[rows]
    return (y > 0 if task.classes else y).to(y.dtype).mean(0).expand(n_outputs, -1)


def linear(task: Task, features: Features) -> Targets:
    x = torch.from_numpy(features).float()[None]
    return torch.cat([fit_to(task.y, PENALTIES)[0].outputs for fit_to in linear_fits(task, x)])


def linear_or_forest(task: Task, features: Features, seed: int) -> Targets:
    """A linear head or extremely randomised trees, whichever is better on a fold's tuning rows."""
    from sklearn.ensemble import ExtraTreesRegressor  # slow to import

    x = torch.from_numpy(features).float()
    mean = task.y.mean(0)
    spread = 1 if task.classes else task.y.std(0).clamp(min=1e-30)
    outputs = []
    for fold, fit_to in zip(task.folds, linear_fits(task, x[None]), strict=True):
        head = fit_to(task.y, PENALTIES)[0].head
        rows = np.random.default_rng(seed).permutation(fold.train)[:_MAX_TREE_ROWS]
        forest = ExtraTreesRegressor(
            _N_TREES,
            min_samples_leaf=max(2, len(rows) * task.y.shape[1] // _MAX_TREE_VALUES),
            max_features=1.0 if features.shape[1] < 20 else 0.4,
            n_jobs=torch.get_num_threads(),
            random_state=seed,
        )
        forest.fit(features[rows], ((task.y[rows] - mean) / spread).squeeze(1).numpy())
        held_out = np.concatenate([fold.tune, fold.test])
        by_forest = torch.from_numpy(forest.predict(features[held_out])).view(len(held_out), -1)
        outputs.append(
            _best_on_tuning_rows(task, fold, [head(x[held_out]), by_forest * spread + mean])
        )
    return torch.cat(outputs)


def bag_of_words(task: Task, texts: Sequence[str]) -> Targets:
    """Ridge regression on the TF-IDF of words and their pairs, with or without letter n-grams."""
    from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
    from sklearn.linear_model import Ridge

    text_of_row, distinct = pd.factorize(pd.Series(texts))
    counters = [
        CountVectorizer(token_pattern=_WORD, max_features=_MAX_NGRAMS),
        CountVectorizer(token_pattern=_WORD, ngram_range=(2, 2), max_features=_MAX_NGRAMS),
        CountVectorizer(
            analyzer="char_wb", ngram_range=(1, 4), lowercase=False, max_features=_MAX_NGRAMS
        ),
    ]
    # Every text gets one more word, so that no kind of n-gram is ever missing altogether.
    counts = [counter.fit_transform([f"{text} . ." for text in distinct]) for counter in counters]
    y = task.y.double().numpy()
    outputs = []
    for fold in task.folds:
        # An example's rows share its text, so each text is fitted once, to their mean target.
        trained, text, n_rows = np.unique(
            text_of_row[fold.train], return_inverse=True, return_counts=True
        )
        targets = csr_array((1 / n_rows[text], (text, np.arange(len(text))))) @ y[fold.train]
        kinds = [TfidfTransformer(sublinear_tf=True).fit(c[trained]).transform(c) for c in counts]
        held_out = text_of_row[np.concatenate([fold.tune, fold.test])]
        candidates = []
        for x in (kinds[0], hstack(kinds, format="csr") / len(kinds) ** 0.5):
            for alpha in _ALPHAS:
                ridge = Ridge(alpha).fit(x[trained], targets, n_rows / n_rows.mean())
                candidates.append(
                    torch.from_numpy(ridge.predict(x)[held_out]).view(len(held_out), -1)
                )
        outputs.append(_best_on_tuning_rows(task, fold, candidates))
    return torch.cat(outputs)


def _best_on_tuning_rows(task: Task, fold: Split[Rows], candidates: Sequence[Targets]) -> Targets:
    """Each has outputs for the tuning rows and then for the test rows, which are returned."""
    y = task.y[fold.tune]

    def errors(outputs: Targets) -> tuple[float, float]:
        outputs = outputs[: len(y)]
        squared = (outputs - y).square().mean(0)
        if not task.classes:
            return 0, float((squared / task.y.var(0).clamp(min=1e-30)).mean())
        return int((y[range(len(y)), outputs.argmax(1)] == 0).sum()), float(squared.sum())

    return min(candidates, key=errors)[len(y) :].to(y.dtype)
