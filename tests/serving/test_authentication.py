import socket
import ssl
import subprocess

import grpc
import pytest
from kserve.protocol.grpc import grpc_predict_v2_pb2 as messages
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

from otoflow.errors import OtoflowError
from otoflow_serving.authentication import Authenticator
from otoflow_serving.server import TlsCertificate
from otoflow_serving.tokens import TokenFile


def build_bearer_header(secret):
    return {"authorization": f"Bearer {secret}"}


def infer_over_grpc(channel, image, headers):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [image]}}
    request = messages.ModelInferRequest(model_name="otoflow", inputs=[tensor])
    return GRPCInferenceServiceStub(channel).ModelInfer(request, metadata=list(headers.items()))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "clinic.example"])
def test_non_loopback_host_needs_tokens_or_a_gateway(host):
    with pytest.raises(OtoflowError, match="otoflow token add"):
        Authenticator.for_host(host)
    assert not Authenticator.for_host(host, "X-Site").allows_anonymous
    TokenFile().add_token("camera", "north")
    assert not Authenticator.for_host(host).allows_anonymous


def test_a_token_names_its_site_until_it_is_revoked(start_server, cli, home, jpeg):
    client = start_server(authenticator=Authenticator(allows_anonymous=False))
    secret = cli("token", "add", "camera", "--site", "north").stdout.strip()
    assert "already named" in cli("token", "add", "camera", "--site", "south", status=1).stderr
    assert secret not in (home / "tokens.json").read_text()
    assert cli("token", "list").stdout.splitlines()[1].split()[:2] == ["camera", "north"]

    with grpc.insecure_channel(client.server.grpc_address) as channel:

        def is_rejected(headers):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                infer_over_grpc(channel, jpeg, headers)
            return client.predict(jpeg, headers=headers).status_code == 401

        assert (
            is_rejected({})
            and is_rejected(build_bearer_header("wrong"))
            and is_rejected({"x-otoflow-site": "north"})
        )
        client.predict_one(jpeg, headers=build_bearer_header(secret) | {"x-otoflow-site": "south"})
        infer_over_grpc(channel, jpeg, build_bearer_header(secret))
        assert client.read_metric("images_total", site="north") == 2
        cli("token", "revoke", "camera")
        assert is_rejected(build_bearer_header(secret))
        assert GRPCInferenceServiceStub(channel).ServerReady(messages.ServerReadyRequest()).ready


def test_only_health_is_open_and_metrics_need_an_operator(start_server):
    client = start_server(authenticator=Authenticator(allows_anonymous=False))
    for path, operations in client.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            status = client.request(method, path.format(name="otoflow", site="north", version=1)).status_code
            assert (status, bool(operation["security"])) == (
                (200, False) if "/health/" in path else (401, True)
            )
    site, operator = (
        TokenFile().add_token("camera", "north"),
        TokenFile().add_token("prometheus", "hq", operator=True),
    )
    assert client.get("/metrics", headers=build_bearer_header(site)).status_code == 403
    assert client.get("/metrics", headers=build_bearer_header(operator)).status_code == 200


def test_a_corrupt_token_file_rejects_every_token(start_server, jpeg):
    client = start_server(authenticator=Authenticator(allows_anonymous=False))
    secret = TokenFile().add_token("camera", "north")
    client.predict_one(jpeg, headers=build_bearer_header(secret))
    TokenFile().path.write_text("{")
    assert client.predict(jpeg, headers=build_bearer_header(secret)).status_code == 503


def test_a_gateway_names_the_site(start_server, jpeg):
    client = start_server(authenticator=Authenticator.for_host("127.0.0.1", "X-Hospital"))
    assert client.predict(jpeg).status_code == 401
    assert client.predict(jpeg, headers=[("X-Hospital", "south"), ("X-Hospital", "north")]).status_code == 400
    assert client.predict(jpeg, headers={"X-Hospital": 'north"} 1'}).status_code == 400
    client.predict_one(
        jpeg,
        headers={"X-Hospital": "north", "Host": "ears.example"} | build_bearer_header("the gateway's own"),
    )
    assert client.read_metric("images_total", site="north") == 1
    assert client.get("/metrics").status_code == 200
    assert client.get("/metrics", headers={"X-Hospital": "north"}).status_code == 403


def test_behind_a_gateway_only_an_operators_token_counts(start_server, jpeg):
    client = start_server(authenticator=Authenticator.for_host("127.0.0.1", "X-Hospital"))
    site, operator = (
        TokenFile().add_token("camera", "north"),
        TokenFile().add_token("ada", "hq", operator=True),
    )
    assert client.predict(jpeg, headers=build_bearer_header(site)).status_code == 401
    assert client.get("/metrics", headers=build_bearer_header(site)).status_code == 401
    assert (
        client.get("/metrics", headers=build_bearer_header(operator) | {"X-Hospital": "north"}).status_code
        == 200
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "website.example"}, 403),
        ({"Origin": "https://website.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "website.example", "Authorization": "Basic eA=="}, 403),
        (build_bearer_header("wrong"), 401),
    ],
)
def test_anonymous_server_rejects_cross_origin_requests(headers, status, shared_client, jpeg):
    assert shared_client.predict(jpeg, headers=headers).status_code == status


def test_tls_covers_http_and_grpc(start_server, find_program, tmp_path, jpeg):
    chain, key = tmp_path / "server.pem", tmp_path / "server.key"
    command = [
        find_program("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=otoflow",
    ]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", chain, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    client = start_server(
        certificate=TlsCertificate(chain, key), client={"verify": ssl.create_default_context(cafile=chain)}
    )
    assert client.server.url.startswith("https:") and client.predict_one(jpeg)["scores"]
    with grpc.secure_channel(
        client.server.grpc_address, grpc.ssl_channel_credentials(chain.read_bytes())
    ) as channel:
        assert infer_over_grpc(channel, jpeg, {}).model_version == "1"
    with pytest.raises(OtoflowError, match="PEM pair"):
        start_server(certificate=TlsCertificate(key, chain))


def test_a_port_in_use_is_reported(start_server):
    with (
        socket.create_server(("127.0.0.1", 0)) as bound_socket,
        pytest.raises(OtoflowError, match=r"in use.*--port"),
    ):
        start_server(port=bound_socket.getsockname()[1])
