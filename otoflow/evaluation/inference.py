"""Inference on stored images."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
from onnx.utils import Extractor

from otoflow import progress
from otoflow.array_types import Floats
from otoflow.config.recipe import Augmentation
from otoflow.data.dataset import Sample, get_image_key
from otoflow.features.extraction import get_or_compute_features
from otoflow.model.directory import GRAPH_FILE, ModelDirectory
from otoflow.model.inference_output import InferenceOutput
from otoflow.model.onnx_session import create_onnx_session
from otoflow.model.predictor import Predictor
from otoflow.parallel import map_in_threads
from otoflow.storage.store import Store

SampleRunner = Callable[[Sample], InferenceOutput]


def run_samples(run_sample: SampleRunner, samples: Sequence[Sample], task: str) -> Iterator[InferenceOutput]:
    """Yield the output of `run_sample` for each sample, in order, and report progress as `task`."""
    return progress.track_progress(map_in_threads(run_sample, samples), task, len(samples))


def create_sample_runner(store: Store, predictor: Predictor) -> SampleRunner:
    """Return a function that runs the model on a stored sample by the same code path as a served image."""
    return lambda sample: predictor.run_inference(
        predictor.decode_image(store.read(get_image_key(sample.image)))
    )


def compute_sample_logits(
    store: Store, predictor: Predictor, samples: Sequence[Sample], task: str = ""
) -> Floats:
    """Return the logits [N, L] of `samples`, and report progress as `task`."""
    outputs = run_samples(
        create_sample_runner(store, predictor), samples, task or f"Scoring {samples[0].split} images"
    )
    return np.array([output.logits for output in outputs], np.float64).reshape(-1, len(predictor.spec.labels))


def create_cached_sample_runner(store: Store, model: ModelDirectory, predictor: Predictor) -> SampleRunner:
    """Like `create_sample_runner`, but a frozen encoder's features come from the cache and only the head
    runs.
    """
    recipe = model.spec.recipe
    if recipe.fine_tunes:
        return create_sample_runner(store, predictor)
    head_session = create_onnx_session(_extract_head_graph(model.read(GRAPH_FILE)))
    no_augmentation = Augmentation(views=0)
    [head_input] = head_session.get_inputs()

    def run_head(sample: Sample) -> InferenceOutput:
        pixels = predictor.decode_image(store.read(get_image_key(sample.image)))
        embedding = get_or_compute_features(store, sample.image, recipe.encoder, no_augmentation, pixels)
        return InferenceOutput(
            pixels, head_session.run(None, {head_input.name: embedding})[0][0], embedding[0]
        )

    return run_head


def _extract_head_graph(graph: bytes) -> bytes:
    """Return the subgraph between the model's embedding and its logits."""
    model = onnx.load_from_string(graph)
    [embedding] = next(node.input for node in model.graph.node if "embedding" in node.output)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(embedding, onnx.TensorProto.FLOAT, None))
    return Extractor(model).extract_model([embedding], ["logits"]).SerializeToString()
