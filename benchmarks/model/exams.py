"""Exam accuracy on assembled clips: python -m benchmarks.model.exams DATA NOT_EAR_DIRECTORY

Each held-out group of the benchmark becomes an H.264 clip of up to four of its stills, shuffled with as many
frames that are blurred, dark or not an ear. Each fold is reported with the combination rule that is best on
the other four. The frames that are not an ear are left out of that choice, so nothing is fitted to them.
"""

import argparse
import io
import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from benchmarks.folds import FOLDS, BenchmarkRow, build_dataset, load_rows
from otoflow.config.recipe import Recipe
from otoflow.evaluation.domains import fit_source_domains
from otoflow.evaluation.inference import create_cached_sample_runner
from otoflow.metrics.bootstrap import compute_bootstrap_estimate, draw_bootstrap_weights
from otoflow.model.exam import ExamReader, ScoredFrame, combine_scored_frames
from otoflow.model.frame_combination import DEFAULT_RULE, CombinationRule
from otoflow.model.prediction import Prediction
from otoflow.model.predictor import Predictor
from otoflow.model.spec import ModelSpec
from otoflow.monitoring.reference_builder import write_reference
from otoflow.parallel import map_in_threads
from otoflow.storage.store import Store, open_store
from otoflow.training.train import train_model

MAX_STILL_COUNT = 4
RULES = [CombinationRule(*values) for values in product((0.8, 0.9, 0.95), (0, 2), (0.1, 0.3, np.inf))]


@dataclass(frozen=True)
class AssembledExam:
    row: BenchmarkRow
    spec: ModelSpec
    stills: list[Prediction]
    """The answers for the group's original files."""
    frames: list[ScoredFrame]
    frame_kinds: list[str]


def train_fold(store: Store, rows: list[BenchmarkRow], fold: int, output_directory: Path) -> Predictor:
    """Return the default model, with an input filter that has not seen `fold` either."""
    dataset = build_dataset(
        [row for row in rows if row.fold != fold], [row for row in rows if row.fold == fold]
    )
    model = train_model(store, dataset, Recipe.load("default"), output_directory)
    predictor = Predictor(model)
    dataset = dataset.replace(samples=tuple(sample for sample in dataset.samples if sample.split != "test"))
    run_sample = create_cached_sample_runner(store, model, predictor)
    samples = {sample.group: sample for sample in dataset.samples}.values()
    outputs = ((sample.source, sample.group, run_sample(sample)) for sample in samples)
    return Predictor(write_reference(model, outputs, domains=fit_source_domains(store, dataset, predictor)))


def encode_clip(frames: Sequence[Image.Image]) -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        options = {"crf": "20", "preset": "veryfast", "threads": "1"}
        stream = output.add_stream(
            "libx264", 4, options=options, width=frames[0].width, height=frames[0].height
        )
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_image(frame)))
        output.mux(stream.encode())
    return file.getvalue()


def assemble_exam(
    predictor: Predictor, rows: list[BenchmarkRow], not_ear_paths: Sequence[Path]
) -> AssembledExam:
    """Return the scored frames of a clip made from `rows`, which are the stills of one ear."""
    rng = np.random.default_rng(int(rows[0].image[:8], 16))
    rows = [rows[index] for index in rng.permutation(len(rows))[:MAX_STILL_COUNT]]
    stills = [Image.open(row.path).convert("RGB") for row in rows]
    frames = [("clean", still) for still in stills]
    for still in stills:
        kind = str(rng.choice(["blurred", "dark", "not_ear"]))
        if kind == "blurred":
            frame = still.filter(ImageFilter.GaussianBlur(rng.uniform(0.005, 0.025) * still.width))
        elif kind == "dark":
            frame = ImageEnhance.Brightness(still).enhance(rng.uniform(0.05, 0.3))
        else:
            not_ear_image = Image.open(not_ear_paths[rng.integers(len(not_ear_paths))])
            frame = ImageOps.fit(not_ear_image.convert("RGB"), still.size)
        frames.append((kind, frame))
    frames = [frames[index] for index in rng.permutation(len(frames))]

    reader = ExamReader(predictor.spec.recipe.encoder.image_size, None)
    clip = encode_clip([frame for _, frame in frames])
    scored_frames = [predictor.score_frame(frame) for frame in reader.read_frames([clip])]
    predictions = [predictor.predict(row.path.read_bytes()) for row in rows]
    return AssembledExam(rows[0], predictor.spec, predictions, scored_frames, [kind for kind, _ in frames])


def assemble_fold(
    store: Store, rows: list[BenchmarkRow], fold: int, not_ear_directory: Path
) -> list[AssembledExam]:
    with tempfile.TemporaryDirectory() as directory:
        predictor = train_fold(store, rows, fold, Path(directory))
    ears: dict[tuple[str, str], dict[str, BenchmarkRow]] = defaultdict(dict)
    for row in rows:
        if row.fold == fold:
            ears[row.group, row.label][row.image] = row
    paths = sorted(not_ear_directory.iterdir())
    return list(
        map_in_threads(lambda ear: assemble_exam(predictor, list(ear.values()), paths), ears.values())
    )


def measure_answer(prediction: Prediction, label: str) -> list[bool]:
    """Return whether the top score is `label`'s, the answer needs review, and its top finding is wrong."""
    top_label = max(prediction.scores, key=prediction.scores.__getitem__)
    return [top_label == label, prediction.needs_review, prediction.labels[:1] not in ([], [label])]


def measure_exam(exam: AssembledExam, rule: CombinationRule, omitted_kind: str = "") -> list[bool]:
    frames = [frame for frame in exam.frames if exam.frame_kinds[frame.reference["frame"]] != omitted_kind]
    result, _ = combine_scored_frames(exam.spec, frames, rule)
    return measure_answer(result.prediction, exam.row.label)


def summarize_exams(exams: Sequence[AssembledExam]) -> dict[str, object]:
    """Return the exams' rates beside those of one clean still, drawn at random from the same ear."""
    is_correct = np.array([[measure_exam(exam, rule, "not_ear")[0] for rule in RULES] for exam in exams])
    folds = np.array([exam.row.fold for exam in exams])
    rules = {fold: RULES[is_correct[folds != fold].sum(0).argmax()] for fold in FOLDS}
    outcomes = {
        "still": np.array(
            [np.mean([measure_answer(still, exam.row.label) for still in exam.stills], 0) for exam in exams]
        ),
        "exam": np.array([measure_exam(exam, rules[exam.row.fold]) for exam in exams]),
        "exam_with_default_rule": np.array([measure_exam(exam, DEFAULT_RULE) for exam in exams]),
    }
    summary: dict[str, object] = {
        "rule_by_fold": {fold: asdict(rule) for fold, rule in rules.items()},
        "best_rule": asdict(RULES[is_correct.sum(0).argmax()]),
    }
    still_counts = np.array([len(exam.stills) for exam in exams])
    for min_count in (1, 2, MAX_STILL_COUNT):
        is_selected = still_counts >= min_count
        weights = draw_bootstrap_weights([exam.row.group for exam in exams if len(exam.stills) >= min_count])
        gains = (outcomes["exam"][:, 0] - outcomes["still"][:, 0])[is_selected]
        summary[f"at_least_{min_count}_stills"] = {
            "exams": int(is_selected.sum()),
            "accuracy_gain": dict(compute_bootstrap_estimate(weights @ gains / weights.sum(1))),
        } | {
            name: dict(
                zip(
                    ("accuracy", "review", "wrong"),
                    values[is_selected].mean(0).round(3).tolist(),
                    strict=True,
                )
            )
            for name, values in outcomes.items()
        }
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains benchmark.csv")
    parser.add_argument("not_ear_directory", type=Path, help="images that show no ear")
    arguments = parser.parse_args()
    store = open_store()
    rows = load_rows(arguments.data, store)
    exams = [exam for fold in FOLDS for exam in assemble_fold(store, rows, fold, arguments.not_ear_directory)]
    print(json.dumps(summarize_exams(exams), indent=1))


if __name__ == "__main__":
    main()
