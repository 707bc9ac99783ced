"""Predictions for image files, clips and directories."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from pathlib import Path

from otoflow.data.sources import Source
from otoflow.images.clips import is_clip
from otoflow.images.laterality import find_laterality, parse_laterality
from otoflow.images.limits import MAX_BYTES, UnreadableImageError
from otoflow.model.exam import ExamFile, ExamResult, check_exam_size
from otoflow.model.prediction import Prediction
from otoflow.model.predictor import MICRO_BATCH_SIZE, Predictor
from otoflow.parallel import get_core_count, map_in_threads

FileReader = Callable[[], bytes]


@dataclass(frozen=True)
class LocalExam:
    """The files that give one answer. `path` is the only file, or the directory of a group of stills."""

    path: Path
    readers: dict[Path, FileReader]

    @property
    def is_group(self) -> bool:
        return self.path not in self.readers

    def list_unreadable_files(self, prediction: Prediction) -> list[tuple[Path, str]]:
        """Return each file that `prediction` was made without, and the reason."""
        paths = list(self.readers)
        entries = prediction.exam["unreadable"] if prediction.exam else []
        return [(paths[entry["file"]], entry["error"]) for entry in entries]


@dataclass(frozen=True)
class ExamListing:
    exams: list[LocalExam] = field(default_factory=list)
    skipped: list[tuple[Path, str]] = field(default_factory=list)
    """The other files of the directories, each with the reason."""


def list_exams(paths: Sequence[Path], group_stills: bool = False) -> ExamListing:
    """Return an exam for each file at or under `paths`. `group_stills` joins each directory's stills."""
    listing = ExamListing()
    groups: dict[Path, LocalExam] = {}
    for path in paths:
        for file_path, read_bytes in _list_image_files(path, listing.skipped):
            if not group_stills or _is_clip_file(read_bytes):
                listing.exams.append(LocalExam(file_path, {file_path: read_bytes}))
                continue
            if file_path.parent not in groups:
                groups[file_path.parent] = LocalExam(file_path.parent, {})
                listing.exams.append(groups[file_path.parent])
            groups[file_path.parent].readers[file_path] = read_bytes
    return listing


def predict_exams(
    predictor: Predictor, exams: Sequence[LocalExam], site: str | None = None, laterality: str | None = None
) -> Iterator[tuple[LocalExam, ExamResult | str]]:
    """Yield each exam, in order, with its result or the reason that it has none."""
    laterality = parse_laterality(laterality)

    def predict_batch(batch: Sequence[LocalExam]) -> list[tuple[LocalExam, ExamResult | str]]:
        """Run each stage on every still before the next stage, which keeps its code in the CPU caches."""
        outcomes: dict[int, ExamResult | str] = {}
        pixels, lateralities = {}, {}
        for index, exam in enumerate(batch):
            try:
                if exam.is_group:
                    check_exam_size(len(exam.readers))
                    files = map(_read_exam_file, exam.readers.values())
                    outcomes[index] = predictor.predict_exam(files, site, laterality)
                    continue
                data = exam.readers[exam.path]()
                if is_clip(data):
                    outcomes[index] = predictor.predict_exam([data], site, laterality)
                else:
                    lateralities[index] = find_laterality(data, laterality)
                    pixels[index] = predictor.decode_image(data)
            except (UnreadableImageError, OSError) as error:
                outcomes[index] = str(error)
        outputs = {index: predictor.run_inference(image) for index, image in pixels.items()}
        for index, output in outputs.items():
            prediction = replace(predictor.postprocess_output(output, site), laterality=lateralities[index])
            outcomes[index] = ExamResult(prediction, output, output)
        return [(exam, outcomes[index]) for index, exam in enumerate(batch)]

    batch_size = MICRO_BATCH_SIZE if len(exams) >= MICRO_BATCH_SIZE * get_core_count() else 1
    batches = batched(exams, batch_size, strict=False)
    return (outcome for outcomes in map_in_threads(predict_batch, batches) for outcome in outcomes)


def _list_image_files(path: Path, skipped: list[tuple[Path, str]]) -> list[tuple[Path, FileReader]]:
    """Return the file at `path`, or a directory's images and clips. Its other files join `skipped`."""
    if not path.is_dir():
        return [(path, partial(_read_image_file, path))]
    source = Source.open(str(path.absolute()))
    other_names = sorted(set(source.paths).difference(source.images))
    skipped += [(path / name, "it is not named as a supported image or clip") for name in other_names]
    skipped += [(path / name, reason) for name, reason in source.files.rejected_paths]
    return [(path / name, partial(source.files.read, name)) for name in source.images]


def _is_clip_file(read_bytes: FileReader) -> bool:
    with suppress(UnreadableImageError, OSError):  # The exam that it joins reports the error.
        return is_clip(read_bytes())
    return False


def _read_exam_file(read_bytes: FileReader) -> ExamFile:
    try:
        return read_bytes()
    except OSError as error:
        return UnreadableImageError(str(error))


def _read_image_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)
