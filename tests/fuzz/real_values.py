"""A schemathesis hook. Generated names and images get a 404 or a 400, so most cases receive valid ones."""

import base64
import itertools
from collections import defaultdict
from contextlib import suppress

import schemathesis

from otoflow.data.synthetic import render_ear_image

VALID_PATH_PARAMETERS = {"name": "otoflow", "version": "1"}
IMAGE_BASE64 = base64.b64encode(render_ear_image(["normal"], ear=1)).decode()
CALL_COUNTERS = defaultdict(itertools.count)


@schemathesis.hook
def before_call(context, case, kwargs):
    phase = next(CALL_COUNTERS[case.operation.label]) % 4
    if phase:
        generated = case.path_parameters or {}
        case.path_parameters = {
            key: VALID_PATH_PARAMETERS.get(key, value) for key, value in generated.items()
        }
    if phase == 1:
        with suppress(TypeError, LookupError):
            case.body["instances"][0]["b64"] = IMAGE_BASE64
        with suppress(TypeError, LookupError):
            case.body["inputs"][0] |= {"shape": [1], "data": [IMAGE_BASE64]}
