"""CloudEvents 1.0 in structured mode, where the JSON body is the event. Binary mode needs no unwrapping."""

import uuid
from datetime import UTC, datetime
from typing import Any

from otoflow_serving.limits import RequestError

MEDIA_TYPE = "application/cloudevents+json"


def is_event(body: dict[str, Any]) -> bool:
    return "specversion" in body


def check_event(event: dict[str, Any]) -> None:
    """Raise RequestError unless `event` has the required attributes and exactly one payload."""
    for name in ("id", "source", "type"):
        if not event.get(name):
            raise RequestError(f"the CloudEvent lacks the required attribute {name}")
    if ("data" in event) == ("data_base64" in event):
        raise RequestError(
            "the CloudEvent needs either data, with the request, or data_base64, with an image file"
        )


def build_response_event(model_name: str, data: Any) -> dict[str, Any]:
    """Return an event that carries `data`, with the `type` and `source` that KServe uses."""
    return {
        "specversion": "1.0",
        "id": str(uuid.uuid4()),
        "source": f"io.kserve.inference.{model_name}",
        "type": "io.kserve.inference.response",
        "time": datetime.now(UTC).isoformat(),
        "datacontenttype": "application/json",
        "data": data,
    }
