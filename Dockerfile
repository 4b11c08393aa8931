ARG BASE=vllm/vllm-openai:v0.36.0
ARG SGLANG_BASE=lmsysorg/sglang:v1.0.2

# Each image already has all that the plugin needs, and keeps its own entry point.
# SOURCE_COMMIT is recorded in the wheel, since the build context has no git history.

FROM ${SGLANG_BASE} AS sglang
ARG SOURCE_COMMIT
RUN --mount=type=bind,target=/src \
    python3 -m pip install --no-cache-dir --no-deps --break-system-packages /src \
    && dsv41-moe check --engine sglang

FROM ${BASE} AS vllm
ARG SOURCE_COMMIT
RUN --mount=type=bind,target=/src \
    uv pip install --system --no-cache --no-deps /src \
    && dsv41-moe check --engine vllm
