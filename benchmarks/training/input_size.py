"""What a smaller input loses: python benchmarks/training/input_size.py DATA EXTERNAL RECIPE...

For each recipe it prints the AUC of normal against abnormal on EXTERNAL/web, for a model trained on DATA,
and the cross-validated AUC of small discs drawn on generated eardrums.
"""

import argparse
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

from benchmarks.folds import BenchmarkRow, build_dataset, load_rows
from otoflow.array_types import Floats
from otoflow.config.recipe import Encoder, Recipe
from otoflow.data.synthetic import CAMERAS, render_ear_image
from otoflow.features.extraction import compute_embedding
from otoflow.images.decode import decode_image
from otoflow.parallel import limit_blas_threads
from otoflow.storage.store import Store, open_store
from otoflow.training.train import fit_frozen_model

COLOURS = {"perforation": (38, 12, 14), "plaque": (250, 248, 236), "tube": (48, 140, 205)}
DIAMETER = 0.03
"""Of a disc, as a fraction of the image's side."""
IMAGE_SIDE = 768
EAR_COUNT = 200


def render_discs(ear: int, is_present: np.ndarray) -> bytes:
    """Return a JPEG of a normal ear, with a disc in each of the `COLOURS` that `is_present` marks."""
    rng = np.random.default_rng(ear)
    camera = list(CAMERAS.values())[ear % len(CAMERAS)]
    image = Image.open(io.BytesIO(render_ear_image([], ear, 0, camera))).resize((IMAGE_SIDE, IMAGE_SIDE))
    angles = 2 * np.pi * (rng.random() + np.arange(len(COLOURS)) / len(COLOURS))
    centres = IMAGE_SIDE * (0.5 + 0.5j + rng.uniform(0.075, 0.2, len(COLOURS)) * np.exp(1j * angles))
    for centre, colour, is_drawn in zip(centres, COLOURS.values(), is_present, strict=True):
        if is_drawn:
            ImageDraw.Draw(image).circle((centre.real, centre.imag), IMAGE_SIDE * DIAMETER / 2, colour)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def embed_files(encoder: Encoder, files: list[bytes]) -> Floats:
    return np.array([compute_embedding(encoder, decode_image(data, encoder.image_size)) for data in files])


def compute_web_auc(store: Store, recipe: Recipe, rows: list[BenchmarkRow], web_directory: Path) -> float:
    fitted = fit_frozen_model(store, build_dataset(rows, []), recipe)
    paths = sorted(web_directory.rglob("*.jpg"))
    embeddings = embed_files(recipe.encoder, [path.read_bytes() for path in paths])
    scores = fitted.spec.compute_scores(fitted.network.compute_logits(embeddings))
    is_normal = [path.parent.name == "normal" for path in paths]
    return roc_auc_score(is_normal, scores[:, fitted.spec.labels.index("normal")])


def compute_disc_aucs(encoder: Encoder, files: list[bytes], targets: np.ndarray) -> dict[str, float]:
    features = scale(embed_files(encoder, files).astype(np.float64))
    scores = cross_val_predict(RidgeCV(np.logspace(2, 5, 4)), features, targets.astype(float))
    return dict(zip(COLOURS, roc_auc_score(targets, scores, average=None).tolist(), strict=True))


@limit_blas_threads()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains benchmark.csv")
    parser.add_argument("external", type=Path, help="the directory that contains web/")
    parser.add_argument("recipes", nargs="+", metavar="RECIPE")
    arguments = parser.parse_args()
    store = open_store()
    rows = load_rows(arguments.data, store)
    targets = np.random.default_rng(0).random((EAR_COUNT, len(COLOURS))) < 0.35
    files = [render_discs(ear, is_present) for ear, is_present in enumerate(targets)]
    for name in arguments.recipes:
        recipe = Recipe.load(name)
        aucs = {"web": compute_web_auc(store, recipe, rows, arguments.external / "web")}
        aucs |= compute_disc_aucs(recipe.encoder, files, targets)
        print(json.dumps({"recipe": name} | {key: round(auc, 3) for key, auc in aucs.items()}), flush=True)


if __name__ == "__main__":
    main()
