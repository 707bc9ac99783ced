#!/bin/sh
# Both Dockerfiles fill /opt/venv with this, in two layers, so that a change to our code keeps the large one:
#   install.sh dependencies EXTRAS    the locked versions of what those extras need
#   install.sh otoflow
set -eu
cd "$(dirname "$0")"
# The system's certificates let a build pass a proxy that inspects TLS.
export VIRTUAL_ENV=/opt/venv UV_SYSTEM_CERTS=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1

if [ "$1" = dependencies ]; then
  pip install --quiet --no-cache-dir --constraint requirements.lock uv
  uv venv --quiet --python python3 "$VIRTUAL_ENV"
  uv pip install --quiet --requirements pyproject.toml --extra "$2" --constraints requirements.lock
  useradd --uid 65532 --home-dir /tmp --no-create-home otoflow
else
  uv pip install --quiet --no-deps .
fi
