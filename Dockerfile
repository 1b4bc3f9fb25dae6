# docker build -t tailrace .
# docker build -t tailrace:cuda --target cuda .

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

# torch's wheel brings CUDA's libraries and Triton, which builds its launchers with a C compiler.
FROM base AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/wheels,target=/wheels pip install "$(echo /wheels/*.whl)[gpu]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_CACHE_DIR=/cache/triton

FROM base AS cpu
RUN --mount=from=build,source=/wheels,target=/wheels pip install /wheels/*.whl
