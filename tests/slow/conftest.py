import numpy as np
import pytest


@pytest.fixture
def purchases(tmp_path):
    """300 purchases of 40 products by 20 households."""
    path, numbers = tmp_path / "purchases.csv", np.arange(300)
    rows = np.column_stack([numbers * 7 % 20, numbers**2 % 3 + numbers % 38])
    np.savetxt(path, rows, "%d", ",", header="household_id,product_id", comments="")
    return path
