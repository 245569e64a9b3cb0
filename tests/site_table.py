"""A table whose sites disagree on the effect of `dose`, so only personal models can learn it."""

import numpy as np
import pandas as pd

SITE_TABLE = "dataset=table dataset.path=sites.csv dataset.client=site"


def write_site_table():
    """Writes `sites.csv` to the working directory, and returns its rows."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": rng.choice([*"abcdefghijkl"], 900), "dose": rng.normal(size=900)})
    frame["age"] = np.where(rng.random(900) < 0.1, np.nan, rng.integers(0, 91, 900))
    frame["ill"] = (frame.dose > 0) ^ (frame.site < "g")
    frame.to_csv("sites.csv", index=False)
    return frame
