FROM vllm/vllm-openai:v0.36.0

# The image already has all that the plugin needs, and its entry point stays `vllm serve`.
RUN --mount=type=bind,target=/src \
    uv pip install --system --no-cache --no-deps /src \
    && dsv41-moe --help > /dev/null
