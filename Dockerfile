# The ctxagent command. It starts its sandboxes on the engine whose socket it is given; see docs/guides/sandboxes.md.
# `--target train` adds the trainer and vLLM, whose wheels bring their own CUDA libraries.
ARG BASE=python:3.12-slim
FROM ${BASE} AS core

RUN command -v git || (apt-get update && apt-get install -y --no-install-recommends git && rm -rf /var/lib/apt/lists/*)

COPY . /src
RUN python3 -m venv /opt/ctxagent && /opt/ctxagent/bin/pip install --no-cache-dir /src \
    # The mounted checkout belongs to the host's user.
    && git config --system safe.directory '*'

ENV PATH=/opt/ctxagent/bin:$PATH CTXAGENT_HOME=/state
WORKDIR /repo
ENTRYPOINT ["ctxagent"]

FROM core AS train
# Triton compiles its launchers when they are first used.
RUN apt-get update && apt-get install -y --no-install-recommends gcc g++ && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir "/src[train-gpu,ray]"
ENV HF_HOME=/state/huggingface

# The last stage is the one that is built by default.
FROM core
