"""The Breast Cancer Wisconsin (Diagnostic) table, and a small MLP that takes its raw columns.

The data are by Wolberg, Street and Mangasarian, and come with scikit-learn.
"""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from salcheck_suites.fitting import fitted

TEST_ROWS = 200


def dataset() -> dict[str, Any]:
    from sklearn.datasets import load_breast_cancer

    table = load_breast_cancer()
    is_test = np.random.default_rng(0).permutation(len(table.target)) < TEST_ROWS
    return {
        "inputs": table.data.astype(np.float32),
        "labels": table.target,
        "metadata": pd.DataFrame({"split": np.where(is_test, "test", "train")}),
        "class_names": list(table.target_names),
        "feature_names": list(table.feature_names),
    }


class MLP(nn.Module):
    mean: Tensor
    spread: Tensor

    def __init__(self, rows: Tensor) -> None:
        """It standardizes each column as in these rows."""
        super().__init__()
        self.register_buffer("mean", rows.mean(0))
        self.register_buffer("spread", rows.std(0))
        self.hidden1, self.hidden2 = nn.Linear(rows.shape[1], 32), nn.Linear(32, 16)
        self.output = nn.Linear(16, 2)

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.hidden1((rows - self.mean) / self.spread).relu()
        logits: Tensor = self.output(self.hidden2(hidden).relu())
        return logits


def trained_mlp(seed: int = 0) -> MLP:
    data = dataset()
    rows = torch.tensor(data["inputs"][(data["metadata"]["split"] == "train").to_numpy()])
    return fitted(lambda: MLP(rows), data, 20, seed)
