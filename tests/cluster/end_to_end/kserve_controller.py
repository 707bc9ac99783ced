"""The objects that KServe's controller and webhook create from an InferenceService in Standard mode.

This follows KServe's source, for the fields that otoflow sets, and replaces KServe where it cannot run.
The merge is that of MergeRuntimeContainers and MergePodSpec, in
pkg/controller/v1beta1/inferenceservice/utils/utils.go.
"""


def build_predictor_objects(service, find_object):
    """Return the Deployment and Service. `find_object(kind, name)` returns an object of the namespace."""
    name, predictor = service["metadata"]["name"], service["spec"]["predictor"]
    model = predictor["model"]
    runtime = find_object("ServingRuntime", model["runtime"])["spec"]
    assert model["modelFormat"]["name"] in [entry["name"] for entry in runtime["supportedModelFormats"]]
    (container,) = runtime["containers"]
    assert container["name"] == "kserve-container"
    container = container | {
        "env": container["env"] + model.get("env", []),
        "resources": model["resources"],
        "volumeMounts": container["volumeMounts"] + model.get("volumeMounts", []),
    }
    # pkg/webhook/admission/pod/storage_initializer_injector.go, CommonStorageInitialization: the webhook
    # adds no container, volume or credential to a pod that has an init container of this name.
    assert "storage-initializer" in [entry["name"] for entry in predictor["initContainers"]]

    selector = {"app": f"isvc.{name}-predictor"}
    labels = selector | {"serving.kserve.io/inferenceservice": name, "component": "predictor"}
    annotations = service["metadata"]["annotations"] | {
        "internal.serving.kserve.io/storage-initializer-sourceuri": model["storageUri"]
    }
    pod = {
        "serviceAccountName": predictor["serviceAccountName"],
        "securityContext": predictor["securityContext"],
        "terminationGracePeriodSeconds": predictor["terminationGracePeriodSeconds"],
        "initContainers": predictor["initContainers"],
        "containers": [container],
        "volumes": runtime["volumes"] + predictor["volumes"],
    }
    ports = [{"name": entry["name"], "port": entry["containerPort"]} for entry in container["ports"]]
    ports[0] |= {"port": 80, "targetPort": ports[0]["port"]}
    metadata = {"name": f"{name}-predictor", "namespace": service["metadata"]["namespace"], "labels": labels}
    template = {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod}
    return [
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": metadata,
            "spec": {
                "replicas": predictor["minReplicas"],
                "selector": {"matchLabels": selector},
                "template": template,
            },
        },
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata,
            "spec": {"selector": selector, "ports": ports},
        },
    ]
