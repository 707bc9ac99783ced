"""Self-contained HTML pages. The Kubeflow and MLflow UIs show them in a frame that can load nothing else."""

import base64
import io
from typing import Any

import jinja2
from PIL import Image

from otoflow.images.decode import Pixels

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("otoflow"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_template(template: str, **values: Any) -> str:
    """Return the file `template` of `otoflow/templates`, rendered with `values` escaped as HTML."""
    return _TEMPLATES.get_template(template).render(values)


def encode_data_uri(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def encode_thumbnail(pixels: Pixels, size: int = 128) -> str:
    """Return a data URI of `pixels` as a JPEG of `size` by `size` pixels."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).resize((size, size)).save(buffer, "JPEG", quality=80)
    return encode_data_uri(buffer.getvalue(), "image/jpeg")
