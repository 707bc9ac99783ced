"""Adds otoflow's own storage initializer to an InferenceService.

KServe's initializer sets no security context, so a "restricted" namespace refuses its pods, and selecting
another by `storageContainerName` needs KServe 0.20. Every release injects no initializer, volume or
credentials into a pod that already has an init container named `storage-initializer`.
"""

from otoflow_serving.deployer.namespace import JsonObject

CONTAINER_NAME = "storage-initializer"
_MODEL_MOUNT = {"name": "kserve-provision-location", "mountPath": "/mnt/models"}
_INHERITED_FIELDS = ("image", "imagePullPolicy", "env", "envFrom", "securityContext", "resources")


def add_storage_initializer(predictor: JsonObject, runtime: JsonObject) -> JsonObject:
    """Return `predictor` with an init container that downloads its `model.storageUri`.

    The container takes its image and S3 settings from the ServingRuntime `runtime`, which has no field for
    init containers. It takes the model's resources, so it adds nothing to the pod's requests.
    """
    model = predictor["model"]
    server = runtime["spec"]["containers"][0] | {key: model[key] for key in model.keys() & {"resources"}}
    initializer = {
        "name": CONTAINER_NAME,
        **{field: server[field] for field in _INHERITED_FIELDS if field in server},
        "command": ["python", "-m", "otoflow.cluster.fetch"],
        "args": [model["storageUri"], _MODEL_MOUNT["mountPath"]],
        "volumeMounts": [_MODEL_MOUNT],
        "terminationMessagePolicy": "FallbackToLogsOnError",  # KServe copies the message to its status.
    }
    return predictor | {
        "initContainers": [*predictor.get("initContainers", ()), initializer],
        "volumes": [*predictor.get("volumes", ()), {"name": _MODEL_MOUNT["name"], "emptyDir": {}}],
        "model": model
        | {"volumeMounts": [*model.get("volumeMounts", ()), _MODEL_MOUNT | {"readOnly": True}]},
    }
