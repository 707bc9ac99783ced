"""Schemathesis, on every route of the server's own OpenAPI document."""

import os
import subprocess
import sys
from pathlib import Path

from tests.fuzz.mutations import EXAMPLE_MULTIPLIER

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_every_response_conforms_to_the_openapi_document(client, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.server.url}/openapi.json"]
    command += [
        "--checks",
        CHECKS,
        "--phases",
        "coverage,fuzzing",
        "--max-examples",
        str(10 * EXAMPLE_MULTIPLIER),
    ]
    command += ["--seed", "0", "--generation-database", "none", "--suppress-health-check", "all"]
    command += ["--max-redirects", "0", "--request-timeout", "120", "--no-shrink", "--no-color"]
    environment = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("real_values.py")), "no_proxy": "*"}
    process = subprocess.run(
        command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
    )
    print(process.stdout, process.stderr)
    assert process.returncode == 0
    for protocol in ("v1", "v2", "explain"):
        assert client.read_metric("requests_total", site="local", protocol=protocol, code="200")
