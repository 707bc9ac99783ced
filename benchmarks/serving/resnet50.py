"""Write a model directory with a ResNet50 at 224 pixels. Its head is untrained, which does not affect
speed.

python resnet50.py DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np

from otoflow.config.recipe import Encoder, Recipe
from otoflow.config.taxonomy import Taxonomy
from otoflow.data.synthetic import render_ear_image
from otoflow.model.directory import ModelDirectory
from otoflow.model.predictor import Predictor
from otoflow.model.spec import Decision, ModelSpec
from otoflow.monitoring.reference_builder import write_reference
from otoflow.networks.build import build_encoder, build_head, build_network
from otoflow.networks.export import save_network

output_directory, taxonomy = Path(sys.argv[1]), Taxonomy.load()
recipe = Recipe(encoder=Encoder(backbone="resnet50", pool="last_stage"))
encoder, labels = build_encoder(recipe.encoder), taxonomy.ids[:9]
embedding_width = encoder.output.shape[1]
save_network(
    build_network(
        encoder, build_head(recipe.head, len(labels), np.zeros(embedding_width), np.ones(embedding_width))
    ),
    output_directory,
)
spec = ModelSpec(
    recipe=recipe, taxonomy=taxonomy, decisions=dict.fromkeys(labels, Decision()), synthetic=True
)
model = ModelDirectory.write_manifest(output_directory, spec)

# With a reference, the endpoint does all its usual work for review and drift.
predictor = Predictor(model)
inference_outputs = (
    predictor.run_inference(predictor.decode_image(render_ear_image(["normal"], ear))) for ear in range(20)
)
write_reference(model, (("site", str(number), reading) for number, reading in enumerate(inference_outputs)))
