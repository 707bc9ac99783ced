"""The servers that otoflow is measured against: KServe's ModelServer around a model directory's network.

    python peer.py onnx|tensorflow plain|tuned MODEL_DIRECTORY PORT

`plain` is a predictor as KServe's examples write one. `tuned` also decodes JPEG at a reduced scale, runs one
image a core on a thread pool, and logs nothing.
"""

import asyncio
import base64
import io
import json
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", TF_CPP_MIN_LOG_LEVEL="3")

import kserve
import numpy as np
import uvicorn
from PIL import Image

runtime, style, model_directory, port = sys.argv[1:]
IS_TUNED = style == "tuned"
IMAGE_SIZE = json.loads(Path(model_directory, "model.json").read_text())["recipe"]["encoder"]["image_size"]


def load_onnx_network():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(IS_TUNED)
    session = onnxruntime.InferenceSession(f"{model_directory}/model.onnx", options)
    return lambda pixels: session.run(["logits"], {"pixels": pixels})[0]


def load_tensorflow_network():
    import keras
    import tensorflow as tf

    if IS_TUNED:
        tf.config.threading.set_intra_op_parallelism_threads(1)
    network = keras.saving.load_model(f"{model_directory}/model.keras")
    signature = [tf.TensorSpec(network.input.shape, tf.uint8)]
    forward = tf.function(lambda pixels: network(pixels, training=False)[0], input_signature=signature)
    return lambda pixels: forward(pixels).numpy()


class PeerModel(kserve.Model):
    def __init__(self):
        super().__init__("otoflow")
        self.network = load_onnx_network() if runtime == "onnx" else load_tensorflow_network()
        self.pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        self.ready = True

    def compute_scores(self, instance):
        image = Image.open(io.BytesIO(base64.b64decode(instance["b64"])))
        if IS_TUNED:
            image.draft("RGB", (IMAGE_SIZE, IMAGE_SIZE))
        pixels = np.asarray(image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))
        return {"scores": (1 / (1 + np.exp(-self.network(pixels[None])[0]))).tolist()}

    async def predict(self, payload, headers=None):
        if not IS_TUNED:
            return {"predictions": [self.compute_scores(instance) for instance in payload["instances"]]}
        jobs = (
            asyncio.wrap_future(self.pool.submit(self.compute_scores, instance))
            for instance in payload["instances"]
        )
        return {"predictions": await asyncio.gather(*jobs)}


class LoopbackConfig(uvicorn.Config):
    def __init__(self, app, **options):
        super().__init__(app, **options | {"host": "127.0.0.1"})


uvicorn.Config = LoopbackConfig
if IS_TUNED:
    logging.disable(logging.INFO)
asyncio.set_event_loop(asyncio.new_event_loop())  # KServe 0.21 expects one, and Python 3.14 creates none.
kserve.ModelServer(http_port=int(port), enable_grpc=False).start([PeerModel()])
