"""NVFlare workspaces for the server, a site and the admin client, generated from a kit at every start."""

from pathlib import Path
from typing import Any

from otoflow.flare.certificates import (
    ADMIN_ROLE,
    CA_FILE,
    CERT_FILE,
    KEY_FILE,
    PROJECT_NAME,
    SERVER_NAME,
    Kit,
    split_address,
)
from otoflow.flare.job import EXECUTOR_CLASS, RELAY_CLASS, write_documents

_SCHEME = "http"  # WebSocket, which "mtls" turns into WebSocket over mutual TLS
_APP_COMMON_PACKAGE = "nvflare.app_common"

# Any role or permission that is not listed is denied.
_AUTHORIZATION = {
    "format_version": "1.0",
    "permissions": {
        ADMIN_ROLE: {
            "submit_job": "any",
            "manage_job": "n:submitter",
            "view": "any",
            "app_command": "n:submitter",
            "byoc": "none",
            "shell_commands": "none",
            "operate": "none",
        }
    },
}
# A job's process connects only to its parent, on loopback, so a site has one outbound connection.
_CONNECTIONS = {
    "allow_adhoc_conns": False,
    "backbone_conn_gen": 1,
    "internal": {"scheme": "tcp", "resources": {"host": "127.0.0.1"}},
}
_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "loggers": {"root": {"level": "INFO", "handlers": ["console"]}},
}


def write_server_workspace(kit: Kit, workspace_directory: Path, listen_host: str) -> None:
    """Write the workspace of a server that binds to `listen_host` into `workspace_directory`."""
    port = split_address(kit.address)[1]
    storage_class = f"{_APP_COMMON_PACKAGE}.storages.filesystem_storage.FilesystemStorage"
    server_config = {
        "name": PROJECT_NAME,
        "service": {"target": f"{listen_host}:{port}", "scheme": _SCHEME},
        "admin_server": listen_host,
        "admin_port": port,
        **_copy_credentials(kit, workspace_directory, "server"),
    }
    resources = _create_resources_config(
        RELAY_CLASS,
        servers=[{"admin_storage": "transfer", "max_num_clients": 1000, "heart_beat_timeout": 60}],
        snapshot_persistor={
            "path": f"{_APP_COMMON_PACKAGE}.state_persistors.storage_state_persistor.StorageStatePersistor",
            "args": {
                "uri_root": "/",
                "storage": {
                    "path": storage_class,
                    "args": {"root_dir": str(workspace_directory / "snapshots"), "uri_root": "/"},
                },
            },
        },
        components=[
            _create_component_config(
                "job_scheduler",
                f"{_APP_COMMON_PACKAGE}.job_schedulers.job_scheduler.DefaultJobScheduler",
                max_jobs=32,
                max_schedule_count=600,
                min_schedule_interval=0.5,
                max_schedule_interval=0.5,
            ),
            _create_component_config(
                "job_manager",
                "nvflare.apis.impl.job_def_manager.SimpleJobDefManager",
                uri_root=str(workspace_directory / "jobs"),
                job_store_id="job_store",
            ),
            _create_component_config("job_store", storage_class),
            _create_component_config(
                "revocation_watcher", "otoflow.flare.launchers.RevocationListWatcher", kit=str(kit.directory)
            ),
            _create_component_config(
                "launcher",
                f"{_APP_COMMON_PACKAGE}.job_launcher.server_process_launcher.ServerProcessJobLauncher",
            ),
        ],
    )
    write_documents(
        workspace_directory,
        {
            "startup/fed_server.json": {"format_version": 2, "servers": [server_config]},
            "disabled_clients.json": {"disabled_clients": kit.removed_sites},
            **resources,
        },
    )


def write_site_workspace(kit: Kit, workspace_directory: Path) -> None:
    client_config = {
        "format_version": 2,
        "require_signed_jobs": True,
        "servers": [
            {
                "name": PROJECT_NAME,
                "service": {"target": kit.address, "scheme": _SCHEME},
                "identity": SERVER_NAME,
            }
        ],
        "client": {
            "fqsn": kit.name,
            "is_leaf": True,
            **_copy_credentials(kit, workspace_directory, "client"),
        },
    }
    resources = _create_resources_config(
        EXECUTOR_CLASS,
        allow_log_streaming=False,
        client={"retry_timeout": 30},
        components=[
            _create_component_config(
                "resource_manager",
                f"{_APP_COMMON_PACKAGE}.resource_managers.list_resource_manager.ListResourceManager",
                resources={},
            ),
            _create_component_config(
                "launcher",
                f"{_APP_COMMON_PACKAGE}.job_launcher.client_process_launcher.ClientProcessJobLauncher",
            ),
            _create_component_config("app_deployer", "otoflow.flare.job_allowlist.AllowlistAppDeployer"),
        ],
    )
    write_documents(workspace_directory, {"startup/fed_client.json": client_config, **resources})


def write_admin_workspace(kit: Kit, workspace_directory: Path) -> None:
    host, port = split_address(kit.address)
    credentials = _copy_credentials(kit, workspace_directory, "client")
    admin_config = {
        "project_name": PROJECT_NAME,
        "username": kit.name,
        "server_identity": SERVER_NAME,
        "scheme": _SCHEME,
        "host": host,
        "port": port,
        "connection_security": "mtls",
        "uid_source": "user_input",
        "with_file_transfer": True,
        "upload_dir": "transfer",
        "download_dir": "transfer",
        "client_key": credentials["ssl_private_key"],
        "client_cert": credentials["ssl_cert"],
        "ca_cert": credentials["ssl_root_cert"],
    }
    (workspace_directory / "transfer").mkdir(exist_ok=True)
    write_documents(
        workspace_directory,
        {
            "startup/fed_admin.json": {"format_version": 1, "admin": admin_config},
            "local/resources.json": {"format_version": 1, "admin": {"authenticate_msg_timeout": 5.0}},
        },
    )


def _copy_credentials(kit: Kit, workspace_directory: Path, file_stem: str) -> dict[str, str]:
    """Copy the kit's files into the workspace, and return the NVFlare settings that name them."""
    (workspace_directory / "startup").mkdir(mode=0o700, parents=True, exist_ok=True)
    settings = {"connection_security": "mtls"}
    for setting, kit_file_name, file_name in (
        ("ssl_root_cert", CA_FILE, "rootCA.pem"),
        ("ssl_cert", CERT_FILE, f"{file_stem}.crt"),
        ("ssl_private_key", KEY_FILE, f"{file_stem}.key"),
    ):
        (workspace_directory / "startup" / file_name).write_bytes(
            (kit.directory / kit_file_name).read_bytes()
        )
        settings[setting] = file_name
    return settings


def _create_component_config(name: str, path: str, **args: object) -> dict[str, object]:
    return {"id": name, "path": path, "args": args}


def _create_resources_config(allowed_class: str, **settings: object) -> dict[str, Any]:
    return {
        "local/resources.json": {
            "format_version": 2,
            "class_list_enforcement_mode": "enforce",
            "class_allow_list": [allowed_class],
            **settings,
        },
        "local/authorization.json": _AUTHORIZATION,
        "local/comm_config.json": _CONNECTIONS,
        "local/log_config.json": _LOGGING,
    }
