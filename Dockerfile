# docker build -t tailrace .

FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md LICENSE ./
COPY csrc csrc
COPY src src
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM python:3.12-slim AS base
# Health checks call curl.
RUN apt-get update && apt-get install -y --no-install-recommends curl \
    && rm -rf /var/lib/apt/lists/*
# Models may be mounted at /models or at /app/models. Any user may write the caches.
RUN mkdir /app /models && ln -s /models /app/models && install -d -m 1777 /cache
ENV HF_HOME=/cache/huggingface TAILRACE_CACHE=/cache/weights PIP_NO_CACHE_DIR=1
WORKDIR /app
EXPOSE 5000
ENTRYPOINT ["tailrace"]
CMD ["serve", "--host", "0.0.0.0"]

FROM base AS cpu
RUN --mount=from=build,source=/wheels,target=/wheels pip install /wheels/*.whl
