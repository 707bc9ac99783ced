"""MLflow's `python_function` flavour. Loading it needs no training code and unpickles nothing."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from otoflow.errors import OtoflowError
from otoflow.images.encodings import decode_base64, is_base64
from otoflow.images.limits import UnreadableImageError
from otoflow.model.directory import ModelDirectory
from otoflow.model.exam import ExamFile
from otoflow.model.prediction import Prediction
from otoflow.model.predictor import Predictor
from otoflow.parallel import map_in_threads

_IMAGE_KEYS = ("image", "b64")
_SITE_KEY = "site"
_LATERALITY_KEY = "laterality"
_OUTPUT_COLUMNS = [*(field.name for field in fields(Prediction)), "error"]


class Pyfunc:
    """The model object that `mlflow.pyfunc.load_model` wraps."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        """Return one row of findings for each image.

        Args:
            model_input: An image, a sequence of images or of records, or a table with a column `image`
                and optionally `site` and `laterality`. An image is the bytes of a still or a clip, their
                base64, or `{"b64": ...}`. A row whose image is a list of these is one exam.
            params: `site` applies to every row that names none.

        An unreadable image fails only its own row, which has an `error`, no scores, and `needs_review`.
        """
        default_site = (params or {}).get(_SITE_KEY) or None
        rows = map_in_threads(
            lambda record: self._predict_row(record, default_site), _split_records(model_input)
        )
        # As objects, or pandas would turn None into NaN, which is not JSON.
        table = pd.DataFrame(list(rows), columns=_OUTPUT_COLUMNS, dtype=object)
        return table.astype({"needs_review": bool, "site_validated": bool})

    def _predict_row(self, record: Any, default_site: str | None) -> dict[str, Any]:
        site = _get_text(record, _SITE_KEY) or default_site
        laterality = _get_text(record, _LATERALITY_KEY)
        try:
            files = _list_files(record)
            if len(files) == 1 and isinstance(files[0], bytes):
                prediction = self._predictor.predict(files[0], site, laterality)
            else:
                prediction = self._predictor.predict_exam(files, site, laterality).prediction
            return asdict(prediction) | {"error": None}
        except UnreadableImageError as error:
            unscored = Prediction(
                labels=[],
                scores={},
                not_assessed=list(self._predictor.get_spec(site).taxonomy.ids),
                needs_review=True,
                review_reason=str(error),
                site_validated=self._predictor.is_site_validated(site),
            )
            return asdict(unscored) | {"error": str(error)}


def _split_records(model_input: Any) -> list[Any]:
    """Return the rows of any form that `mlflow models serve` or a Python caller passes."""
    if isinstance(model_input, pd.DataFrame):
        if len(model_input.columns) > 1 and not any(key in model_input for key in _IMAGE_KEYS):
            raise OtoflowError(f'the input has the columns {list(model_input)!r:.200}; name one "image"')
        return model_input.to_dict("records")
    if isinstance(model_input, Mapping):
        columns = {key: _unwrap_array(value) for key, value in model_input.items()}
        lengths = {len(value) for value in columns.values() if isinstance(value, list | tuple)}
        if len(lengths) > 1:
            raise OtoflowError(f"the input's columns differ in length: {sorted(lengths)}")
        records = []
        for index in range(max(lengths, default=1)):
            record = {
                key: value[index] if isinstance(value, list | tuple) else value
                for key, value in columns.items()
            }
            records.append(record)
        return records
    model_input = _unwrap_array(model_input)
    if isinstance(model_input, bytes | bytearray | memoryview | str):
        return [model_input]
    return list(model_input)


def _unwrap_array(value: Any) -> Any:
    """MLflow wraps JSON values in arrays, scalars too."""
    return value.tolist() if isinstance(value, np.ndarray | pd.Series) else value


def _get_text(record: Any, key: str) -> str | None:
    """Return the cell `key` of a row, or None if it is absent or empty."""
    value = _unwrap_array(record.get(key)) if isinstance(record, Mapping) else None
    return None if pd.isna(value) is True or value == "" else str(value)


def _list_files(value: Any) -> list[ExamFile]:
    """Return the files of one row, with an error in place of each malformed one."""
    value = _unwrap_array(value)
    if isinstance(value, Mapping):
        other_keys = [key for key in value if key not in (_SITE_KEY, _LATERALITY_KEY)]
        keys = [key for key in _IMAGE_KEYS if key in value] or other_keys
        if len(keys) == 1:
            return _list_files(value[keys[0]])
    elif isinstance(value, list | tuple) and value:
        return [file for element in value for file in _list_files(element)]
    elif isinstance(value, str | bytes | bytearray | memoryview):
        data = value if isinstance(value, str) else bytes(value)
        try:
            return [decode_base64(data) if isinstance(data, str) or is_base64(data) else data]
        except UnreadableImageError as error:
            return [error]
    return [UnreadableImageError('an image must be the file\'s bytes, their base64, or {"b64": ...}')]


def _load_pyfunc(path: str) -> Pyfunc:
    return Pyfunc(Predictor(ModelDirectory.open(Path(path))))
