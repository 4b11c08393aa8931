ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

# Recorded in the wheel, since the build context has no git history.
ARG SOURCE_COMMIT

# The image already has all that the plugin needs, and its entry point stays `vllm serve`.
RUN --mount=type=bind,target=/src \
    uv pip install --system --no-cache --no-deps /src \
    && dsv41-moe check
