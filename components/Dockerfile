# The images with TensorFlow. `make images` builds them, from the root of the checkout:
#   --target components                  pipeline tasks
#   --target site                        a hospital's site, and the federation server
#   --build-arg EXTRAS=federate,cuda     either, with NVIDIA's libraries
FROM python:3.14-slim AS components
ARG EXTRAS=federate
ENV PATH=/opt/venv/bin:$PATH HF_HOME=/opt/otoflow/weights OTOFLOW_CACHE=/opt/otoflow/encoders
COPY pyproject.toml requirements.lock components/install.sh /opt/source/
RUN sh /opt/source/install.sh dependencies $EXTRAS
COPY components/check_cuda.py /opt/source/
RUN case $EXTRAS in *cuda*) python /opt/source/check_cuda.py ;; esac
COPY . /opt/source
RUN sh /opt/source/install.sh otoflow \
 && HF_HUB_DISABLE_XET=1 python -m otoflow.cluster.prefetch_weights && chmod -R a+rX /opt/otoflow
# Only /tmp is written to, so the root can be read-only.
ENV HOME=/tmp OTOFLOW_HOME=/tmp/otoflow HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
WORKDIR /tmp
USER 65532:65532
CMD ["otoflow", "--help"]

FROM components AS site
ENTRYPOINT ["python", "-m", "otoflow.flare"]
CMD ["site", "--kit", "/etc/otoflow/kit", "--policy", "/etc/otoflow/policy/policy.yaml"]
