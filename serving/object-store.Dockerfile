# The bundled S3 store: SeaweedFS behind HAProxy. MinIO runs only to read the buckets of release 0.2.0 during
# their migration. `make images` builds it on the server image, which has the Python entry point.
ARG SERVER_IMAGE
FROM mambaorg/micromamba:2.3.2 AS packages
RUN micromamba create -y -q -p /tmp/store -c conda-forge seaweedfs=4.18 minio-server=2025.01.20.14.49.07

FROM $SERVER_IMAGE
USER root
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends haproxy && rm -r /var/lib/apt/lists
COPY --from=packages /tmp/store/bin/weed /tmp/store/bin/minio /usr/bin/
ENV PATH=$PATH:/usr/sbin
USER 65532:65532
EXPOSE 9000
ENTRYPOINT ["python", "-m", "otoflow.cluster.object_store"]
