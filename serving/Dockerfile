# The images without TensorFlow. `make images` builds them, from the root of the checkout:
#   --target server                                the predictor and the deployer
#   --target mlflow --build-arg EXTRAS=tracking     MLflow, with PostgreSQL, S3 and authentication
FROM python:3.14-slim AS installed
ARG EXTRAS=serve
ENV PATH=/opt/venv/bin:$PATH
COPY pyproject.toml requirements.lock components/install.sh /opt/source/
RUN sh /opt/source/install.sh dependencies $EXTRAS
COPY . /opt/source
RUN sh /opt/source/install.sh otoflow
# Only /tmp is written to, so the root can be read-only.
ENV HOME=/tmp OTOFLOW_HOME=/tmp/otoflow PYTHONUNBUFFERED=1
WORKDIR /tmp
USER 65532:65532

FROM installed AS mlflow
ENV MLFLOW_DISABLE_TELEMETRY=true AWS_EC2_METADATA_DISABLED=true
CMD ["mlflow", "server"]

FROM installed AS server
EXPOSE 8080 8081
ENTRYPOINT ["python", "-m", "otoflow_serving"]
