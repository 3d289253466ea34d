"""What the pressure models share. They predict registers and speed without compiling.

Their trees ship in model/, and `python -m rlens_tvm.fit` rebuilds them.
"""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from rlens_tvm.backends.template import Template
from rlens_tvm.ir.dtypes import Array
from rlens_tvm.support.files import locked, marked, replace_files, require_ours
from rlens_tvm.support.interrupts import uninterrupted

with uninterrupted():
    import xgboost

SHIPPED = Path(__file__).with_name("model")
Templates = Sequence[Template[Any]]

# A model's own setting leaves some loops to OpenMP, whose idle threads then spin.
_one_thread = partial(xgboost.config_context, nthread=1)
_TREES = {"max_depth": 4, "eta": 0.1, "min_child_weight": 3, "subsample": 0.9}
# More excess never helps. Few features at each split make the trees lean on no single one,
# which is what carries over to another family.
_LOOP_TREES = {"max_depth": 8, "colsample_bynode": 0.3, "min_child_weight": 0.3}


def boost(
    features: Array, label: Array, margin: Any, rounds: int, **options: Any
) -> xgboost.Booster:
    """Fits trees to what `margin` leaves unexplained. Pass the same margin when predicting."""
    start = np.broadcast_to(margin, len(label))
    with _one_thread():
        data = xgboost.DMatrix(features, label, base_margin=start)
        return xgboost.train({**_TREES, **options}, data, rounds)


def apply(model: xgboost.Booster, features: Array, margin: Array) -> Array:
    with _one_thread():
        found = model.inplace_predict(features, base_margin=margin, predict_type="margin")
    return np.asarray(found)


@dataclass(frozen=True)
class RegisterModel:
    """Corrects the register-counting formula by what rlens-llc reported."""

    excess: xgboost.Booster
    spilling: xgboost.Booster

    @classmethod
    def fit(cls, loops: Array, excess: Array, spills: Array) -> Self:
        balance = (~spills).sum() / max(1, spills.sum())
        trees = {**_LOOP_TREES, "monotone_constraints": (1,) + (0,) * (loops.shape[1] - 1)}
        classify = {"objective": "binary:logistic", "scale_pos_weight": balance, **trees}
        regress = {**trees, "max_depth": 4, "objective": "reg:absoluteerror", "eta": 0.3}
        return cls(
            boost(loops, excess, loops[:, 0], 60, **regress),
            boost(loops, spills, loops[:, 0] - 0.5, 150, **classify),
        )

    def predict(self, loops: Array) -> tuple[Array, Array]:
        formula = loops[:, 0]
        return apply(self.excess, loops, formula), apply(self.spilling, loops, formula - 0.5)

    def save(self, folder: Path, features: Sequence[str], prefix: str = "") -> None:
        for name, trees in vars(self).items():
            trees.set_attr(features=" ".join(features))
            trees.save_model(folder / f"{prefix}{name}.json")

    @classmethod
    def shipped(cls, features: Sequence[str], prefix: str = "") -> Self:
        models = [read_trees(SHIPPED / f"{prefix}{field.name}.json") for field in fields(cls)]
        if any(trees.attr("features") != " ".join(features) for trees in models):
            raise RuntimeError("the pressure model has other features; run python -m rlens_tvm.fit")
        return cls(*models)


def require_room(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        require_ours(folder / name, _is_ours)


def _is_ours(path: Path) -> bool:
    """xgboost sorts the attributes, and only trees of speeds have `families`."""
    start = b'{"learner":{"attributes":{"%s":"'
    return any(marked(start % first)(path) for first in (b"families", b"features"))


def replace_trees(folder: Path, save: Callable[[Path], None]) -> None:
    """All the files that `save` writes in the folder that it is given, or none of them."""
    with tempfile.TemporaryDirectory(prefix="rlens-") as private:
        save(Path(private))
        files = {path.name: path.read_bytes() for path in Path(private).iterdir()}
    with locked(folder):
        require_room(folder, files)
        replace_files(folder, files)


def read_trees(path: Path) -> xgboost.Booster:
    return xgboost.Booster({"nthread": 1}, model_file=path)
