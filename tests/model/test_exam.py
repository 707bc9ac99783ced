import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from otoflow.config.recipe import Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.images.limits import UnreadableImageError
from otoflow.model import exam
from otoflow.model.frame_combination import combine_frames
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.input_filter import ReviewReason
from otoflow.model.prediction import Prediction, list_findings
from otoflow.model.predictor import Predictor
from otoflow.model.spec import Decision, ModelSpec
from tests.images.clip_files import (
    blur_frame,
    encode_dicom_frames,
    encode_dicom_video,
    encode_video,
    render_frame,
)

SPEC = ModelSpec(
    recipe=Recipe(),
    taxonomy=Taxonomy.load(),
    decisions=dict.fromkeys(["normal", "earwax_plug", "tympanic_perforation"], Decision()),
    seen_together=(),
)
NORMAL, WAX, PERFORATION = np.where(np.eye(3), 0.95, 0.03).tolist()
UNCERTAIN = [0.6, 0.1, 0.2]
EAR = render_frame("tympanic_perforation")
BLACK = Image.new("RGB", EAR.size)


def combine_scores(frame_scores, spec=SPEC):
    return combine_frames(spec, np.array(frame_scores), np.zeros(len(frame_scores)))


def create_frame(level, reason, scores=WAX):
    output = InferenceOutput(np.full((160, 160, 3), level, np.uint8), np.zeros(3), np.zeros(1))
    prediction = Prediction([], dict(zip(SPEC.labels, scores, strict=True)), [], bool(reason), reason)
    return exam.ScoredFrame({"file": 0, "frame": 0, "seconds": None}, output, prediction)


def encode_png(frame):
    frame.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


@pytest.fixture(scope="module")
def predictor(model):
    return Predictor(model)


def test_a_finding_that_is_clear_in_a_few_frames_is_reported_from_them():
    combined = combine_scores([UNCERTAIN] * 20 + [PERFORATION] * 2)
    assert list_findings(SPEC, combined.scores) == ["tympanic_perforation"]
    assert (combined.ranking[:2], combined.is_contradictory) == ([20, 21], False)


@pytest.mark.parametrize(
    ("frame_scores", "expected"),
    [
        ([NORMAL] * 4 + [PERFORATION] * 4, True),
        ([NORMAL] * 20 + [PERFORATION] * 2, True),
        ([WAX] * 4 + [PERFORATION] * 4, True),
        ([NORMAL] + [PERFORATION] * 7, False),
        ([WAX, PERFORATION, [0.01, 0.9, 0.9]], False),
    ],
)
def test_contradictions_between_frames(frame_scores, expected):
    assert combine_scores(frame_scores).is_contradictory == expected


def test_findings_that_shared_a_training_image_may_be_in_different_frames():
    spec = SPEC.replace(seen_together=(("earwax_plug", "tympanic_perforation"),))
    combined = combine_scores([WAX] * 6 + [PERFORATION] * 2, spec)
    assert not combined.is_contradictory
    assert set(list_findings(spec, combined.scores)) == {"earwax_plug", "tympanic_perforation"}


@given(arrays(float, st.tuples(st.integers(1, 12), st.just(3)), elements=st.floats(0, 1)))
def test_scores_stay_within_the_frames_and_a_clear_finding_excludes_normal(frame_scores):
    scores = combine_scores(frame_scores).scores
    assert (frame_scores.min(0) - 1e-9 <= scores).all() and (scores <= frame_scores.max(0) + 1e-9).all()
    if frame_scores[:, 1:].max() >= 0.95:
        assert "normal" not in list_findings(SPEC, scores)


@pytest.mark.parametrize(
    ("reason", "level", "dropped_count", "expected"),
    [
        (ReviewReason.BLURRED, 100, 23, None),
        (ReviewReason.UNFAMILIAR, 100, 8, None),
        (ReviewReason.UNFAMILIAR, 20, 23, None),
        (ReviewReason.UNFAMILIAR, 100, 9, ReviewReason.NO_USABLE_FRAME),
        (ReviewReason.NOT_OTOSCOPY, 100, 23, ReviewReason.NO_USABLE_FRAME),
    ],
)
def test_one_accepted_frame_does_not_outweigh_a_foreign_clip(reason, level, dropped_count, expected):
    frames = [create_frame(100, None)] + [create_frame(level, reason)] * dropped_count
    result, _ = exam.combine_scored_frames(SPEC, frames)
    assert result.prediction.review_reason == expected


@pytest.mark.parametrize(
    ("unfamiliar_count", "expected_reason", "expected_scores"),
    [(1, None, NORMAL), (2, ReviewReason.NO_USABLE_FRAME, PERFORATION)],
)
def test_a_normal_frame_does_not_outweigh_more_unfamiliar_frames_with_a_finding(
    unfamiliar_count, expected_reason, expected_scores
):
    unfamiliar_frames = [create_frame(100, ReviewReason.UNFAMILIAR, PERFORATION)] * unfamiliar_count
    result, _ = exam.combine_scored_frames(SPEC, [create_frame(100, None, NORMAL), *unfamiliar_frames])
    assert result.prediction.review_reason == expected_reason
    assert list(result.prediction.scores.values()) == pytest.approx(expected_scores)


def test_a_clip_is_answered_from_its_usable_frames(predictor):
    prediction = predictor.predict(encode_video([BLACK, blur_frame(EAR), EAR, blur_frame(EAR)]))
    assert prediction.labels == predictor.predict(encode_png(EAR)).labels == ["tympanic_perforation"]
    assert prediction.exam == {
        "frame_count": 4,
        "sampled_count": 4,
        "frames": [{"file": 0, "frame": 2, "seconds": 0.2}],
        "dropped": {"blurred": 2, "blank": 1},
        "unreadable": [],
    }


def test_a_frame_is_scored_as_its_still_is(predictor):
    canvas = Image.new("RGB", (3 * EAR.width, 2 * EAR.height))
    canvas.paste(EAR, (40, 30))
    still_scores = predictor.predict(encode_png(canvas)).scores
    assert predictor.predict(encode_dicom_frames([canvas, canvas])).scores == pytest.approx(still_scores)


def test_an_exam_without_a_usable_frame_asks_for_a_recapture(predictor):
    prediction = predictor.predict(encode_video([BLACK, blur_frame(EAR)]))
    assert (prediction.needs_review, prediction.labels, prediction.exam["frames"]) == (True, [], [])
    assert "recapture" in prediction.review_reason


def test_an_unreadable_still_is_named_and_the_others_answer(predictor):
    result = predictor.predict_exam([encode_png(BLACK), b"cut", encode_png(EAR)])
    assert result.prediction.labels == ["tympanic_perforation"]
    assert [entry["file"] for entry in result.prediction.exam["unreadable"]] == [1]
    assert np.array_equal(result.best_output.pixels, predictor.decode_image(encode_png(EAR)))
    with pytest.raises(UnreadableImageError, match="not an image"):
        predictor.predict_exam([b"cut", b"short"])


def test_laterality_comes_from_dicom_or_the_caller(predictor):
    assert predictor.predict(encode_dicom_video(encode_video([EAR]), Laterality="L")).laterality == "left"
    assert predictor.predict(encode_dicom_frames([EAR], ImageLaterality="R")).laterality == "right"
    assert predictor.predict(encode_png(EAR), laterality="Left").laterality == "left"


@pytest.mark.parametrize(
    ("headers", "laterality", "message"),
    [
        ([{"Laterality": "L"}], "right", "of the right ear, but a DICOM header says left"),
        ([{"Laterality": "L"}, {"Laterality": "R"}], None, "of the left ear"),
        ([{"PatientID": "1"}, {}, {"PatientID": "2"}], None, "different patient ids"),
        ([{}], "both", 'must be "left" or "right"'),
    ],
)
def test_an_exam_is_one_ear_of_one_patient(predictor, headers, laterality, message):
    with pytest.raises(UnreadableImageError, match=message):
        predictor.predict_exam([encode_dicom_frames([EAR], **header) for header in headers], None, laterality)


def test_an_exam_has_a_frame_limit(predictor, monkeypatch):
    monkeypatch.setattr(exam, "MAX_EXAM_FRAMES", 3)
    with pytest.raises(UnreadableImageError, match="limit of 3 stills and sampled frames"):
        predictor.predict_exam([encode_video([BLACK] * 2)] * 2)


def test_noise_in_a_black_surround_does_not_make_a_clip_unfamiliar(predictor, monkeypatch):
    monkeypatch.setattr(
        predictor.input_filter, "is_in_training_domain", lambda output: not output.pixels[:8, :8].any()
    )
    offsets = np.linspace(-1, 1, EAR.width)
    is_surround = np.hypot(offsets, offsets[:, None])[..., None] > 1
    noise = np.random.default_rng(0).integers(0, 9, is_surround.shape, np.uint8)
    frame = Image.fromarray(np.where(is_surround, noise, EAR))
    assert predictor.predict(encode_video([frame] * 2)).labels == ["tympanic_perforation"]
    assert predictor.predict_exam([encode_png(frame)]).prediction == predictor.predict(encode_png(frame))
    assert predictor.predict(encode_png(frame)).review_reason == ReviewReason.UNFAMILIAR
