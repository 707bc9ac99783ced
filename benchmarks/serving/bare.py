"""Decoding and ONNX Runtime alone, on every core.

    python bare.py MODEL_DIRECTORY

For each input line `SECONDS DIRECTORY`, it prints the images per second on that directory's files.
"""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from otoflow.images.decode import decode_image
from otoflow.model.directory import GRAPH_FILE, ModelDirectory
from otoflow.model.onnx_session import create_onnx_session
from otoflow.model.predictor import MICRO_BATCH_SIZE
from otoflow.parallel import get_core_count

model = ModelDirectory.open(Path(sys.argv[1]))
session = create_onnx_session(model.read(GRAPH_FILE))
image_size = model.spec.recipe.encoder.image_size


def measure_image_rate(images, seconds):
    image_cycle = itertools.cycle(images)
    image_count = 0
    started_at = time.perf_counter()
    while (elapsed := time.perf_counter() - started_at) < seconds:
        for pixels in [
            decode_image(next(image_cycle), image_size) for _ in range(MICRO_BATCH_SIZE)
        ]:  # As the endpoint does.
            session.run(["logits", "embedding"], {"pixels": pixels[None]})
        image_count += MICRO_BATCH_SIZE
    return image_count / elapsed


with ThreadPoolExecutor(get_core_count()) as pool:
    for line in sys.stdin:
        seconds, directory = line.rstrip("\n").split(" ", 1)
        images = [path.read_bytes() for path in Path(directory).iterdir()]
        print(
            sum(
                pool.map(measure_image_rate, [images] * get_core_count(), [float(seconds)] * get_core_count())
            ),
            flush=True,
        )
