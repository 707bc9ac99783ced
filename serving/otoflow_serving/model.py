"""The prediction service as a KServe model, behind KServe's data plane."""

from importlib.metadata import version
from typing import Any

from kserve import InferRequest, Model, ModelRepository
from kserve.protocol.dataplane import DataPlane

from otoflow_serving import tensors
from otoflow_serving.authentication import CURRENT_CALLER
from otoflow_serving.limits import RequestError
from otoflow_serving.prediction_service import PredictionOptions, PredictionService, ServedModel


class OtoflowModel(Model):
    def __init__(self, name: str, service: PredictionService) -> None:
        super().__init__(name)
        self.service = service
        self.ready = True

    async def predict(self, payload: Any, headers: Any = None) -> Any:
        site = CURRENT_CALLER.get().site_key
        if isinstance(payload, InferRequest):
            served_model = self.get_served_model(payload.model_version)
            options = PredictionOptions(served_model, site, explain=tensors.get_flag(payload, "explain"))
            entries = await self.service.predict_exams(options, tensors.pop_exams(payload))
            return tensors.build_infer_response(payload, served_model, site, entries)
        return {
            "predictions": await self.service.predict_exams(
                PredictionOptions(self.get_served_model(), site), payload["instances"]
            )
        }

    async def explain(self, payload: Any, headers: Any = None) -> dict[str, Any]:
        options = PredictionOptions(
            self.get_served_model(),
            CURRENT_CALLER.get().site_key,
            explain=True,
            record_metrics=payload["count"],
        )
        return {"explanations": await self.service.predict_exams(options, payload["instances"])}

    def get_served_model(self, version: str | None = None) -> ServedModel:
        """Return the served model. Raise a 404 if `version` is set and is not its version."""
        served_model = self.service.served_model
        if version and version != served_model.version:
            raise RequestError(
                f"version {version!r:.80} is not being served; version {served_model.version} is", 404
            )
        return served_model


class OtoflowDataPlane(DataPlane):
    """Serves one model, which the registry selects. Callers can neither load nor unload it."""

    def __init__(self, model: OtoflowModel) -> None:
        repository = ModelRepository()
        repository.update(model)
        super().__init__(repository)
        self.model = model

    def metadata(self) -> dict[str, Any]:
        return {"name": "otoflow", "version": version("otoflow"), "extensions": ["binary_tensor_data"]}

    def get_served_model(self, name: str, version: str | None = None) -> ServedModel:
        """Return the served model. Raise a 404 if `name` or `version` does not match it."""
        if name != self.model.name:
            raise RequestError(f'there is no model {name!r:.80}; this server has "{self.model.name}"', 404)
        return self.model.get_served_model(version)

    def get_model_metadata(self, name: str, version: str | None = None) -> dict[str, Any]:
        """Return the V2 model metadata, with the output shapes for the caller's site."""
        served_model = self.get_served_model(name, version)
        labels = served_model.predictor.get_spec(CURRENT_CALLER.get().site).labels
        return {
            "name": name,
            "versions": [served_model.version],
            "platform": "onnx_onnxv1",
            "inputs": tensors.INPUT_METADATA,
            "outputs": tensors.describe_outputs(len(labels)),
        }
