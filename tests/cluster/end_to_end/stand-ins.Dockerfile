# The other projects' images that the story uses, for a machine that can reach no image registry.
# Each holds the real program, from Debian. Tag each target as its comment says.

# postgres:15-bookworm
FROM python:3.14-slim AS postgres
RUN useradd --uid 999 postgres && apt-get update -qq \
 && apt-get install -y -qq --no-install-recommends postgresql-15
ENV PATH=/usr/lib/postgresql/15/bin:$PATH

# prom/prometheus:v3.5.0
FROM python:3.14-slim AS prometheus
RUN apt-get update -qq && apt-get install -y -qq --no-install-recommends prometheus
ENTRYPOINT ["prometheus"]
