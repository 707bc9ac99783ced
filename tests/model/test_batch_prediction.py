import json

import otoflow_api
from otoflow.model.predictor import Predictor
from tests.images.clip_files import blur_frame, encode_video, render_frame
from tests.images.test_decode import RGB_IMAGE, encode_dicom, encode_image


def test_a_directory_gives_the_same_predictions_as_its_single_images(model, tmp_path):
    files = {f"{index:02}.png": encode_image(RGB_IMAGE.rotate(10 * index)) for index in range(9)} | {
        "IM0001": encode_dicom(RGB_IMAGE),
        "clip.MP4": encode_video([render_frame("normal")] * 2),
    }
    for name, data in (files | {"04b.jpg": b"cut", "README": b"words", ".DS_Store": b""}).items():
        (tmp_path / name).write_bytes(data)
    predictor = Predictor(model)
    predictions = otoflow_api.predict(tmp_path, predictor)
    [rejected], [skipped] = predictions.rejected, predictions.skipped
    assert (rejected.path, skipped.path) == (str(tmp_path / "04b.jpg"), str(tmp_path / "README"))
    assert "not an image" in rejected.reason
    assert list(predictions.images.items()) == [
        (tmp_path / name, predictor.predict(data)) for name, data in files.items()
    ]


def test_the_command_answers_each_directory_of_stills_and_each_clip(cli, model, tmp_path):
    wax, normal = render_frame("earwax_plug"), render_frame("normal")
    files = {
        "one/a.png": encode_image(blur_frame(wax)),
        "one/b.png": encode_image(wax),
        "one/c.png": b"cut",
        "one/clip.webm": encode_video([normal] * 2, "webm", "libvpx-vp9"),
        "two/a.png": encode_image(normal),
        "two/film.avi": b"RIFF",
    }
    root = tmp_path / "ears"
    for name, data in files.items():
        (root / name).parent.mkdir(exist_ok=True, parents=True)
        (root / name).write_bytes(data)
    options = ["--exam", "--laterality", "left", "--heat-maps", tmp_path / "maps", "--json"]
    process = cli("predict", root, "--model", model.path, *options, status=1)
    answers = list(map(json.loads, process.stdout.splitlines()))
    assert [(answer["image"], answer["labels"], answer["laterality"]) for answer in answers] == [
        (str(root / "one"), ["earwax_plug"], "left"),
        (str(root / "one/clip.webm"), ["normal"], "left"),
        (str(root / "two"), ["normal"], "left"),
    ]
    assert answers[0]["files"][answers[0]["exam"]["frames"][0]["file"]] == str(root / "one/b.png")
    heat_map_paths = [path for answer in answers for path in answer["heat_maps"].values()]
    assert sorted(heat_map_paths) == sorted(map(str, (tmp_path / "maps").iterdir()))
    assert "c.png: not an image" in process.stderr and "film.avi" in process.stderr
