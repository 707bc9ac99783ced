"""The heat maps of an answer's findings, over its still or its exam's best frame."""

import io
import os
from pathlib import Path

from PIL import Image

from otoflow.model.exam import ExamResult
from otoflow.model.heat_maps import HeatMapGenerator, render_overlay
from otoflow.model.predictor import Predictor
from otoflow.serialization import compute_sha256


class Explainer:
    """Renders heat maps for the results of `predictor`."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self._generator = HeatMapGenerator(predictor.model_directory)

    def render_overlays(self, result: ExamResult, site: str | None) -> dict[str, bytes]:
        """Return a transparent PNG for each finding, to lay over `result.best_output.pixels`."""
        findings, pixels = result.prediction.labels, result.best_output.pixels
        if not findings:
            return {}
        heat_maps = self._generator.compute_heat_maps(pixels, self._predictor.get_site_model(site))
        labels = self._predictor.get_spec(site).labels
        return {label: render_overlay(heat_maps[labels.index(label)], len(pixels)) for label in findings}

    def save_heat_maps(
        self, result: ExamResult, site: str | None, exam_path: Path, output_directory: Path
    ) -> dict[str, Path]:
        """Write each finding's heat map over the best frame, and return the files by label.

        The names have a hash of `exam_path`, since exams in different directories often share a name.
        """
        absolute_path = exam_path.resolve()
        prefix = f"{absolute_path.stem:.40}-{compute_sha256(os.fsencode(absolute_path)):.8}"
        frame = Image.fromarray(result.best_output.pixels).convert("RGBA")
        output_directory.mkdir(parents=True, exist_ok=True)
        paths = {}
        for label, png in self.render_overlays(result, site).items():
            paths[label] = output_directory / f"{prefix}-{label}.png"
            Image.alpha_composite(frame, Image.open(io.BytesIO(png)).convert("RGBA")).save(paths[label])
        return paths
