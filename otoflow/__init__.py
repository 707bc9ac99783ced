"""Train, check, ship and monitor a multilabel eardrum classifier without pooling images."""

import os

from otoflow.parallel import limit_native_thread_pools

# Dependencies read these variables at import time, so they are set before any of them is imported.
for _name, _value in {
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}.items():
    os.environ.setdefault(_name, _value)
limit_native_thread_pools()
