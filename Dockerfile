# One image for the head and every pool: vLLM's wheel has code for both sm_89 and sm_120. See docs/kubernetes.md.
# The CUDA version is PyTorch's. It is the devel image because FlashInfer compiles kernels when an engine starts.
FROM nvidia/cuda:13.0.3-devel-ubuntu24.04

# Triton compiles against Python's headers. The compat libcuda is for drivers older than 580, and on one newer than
# itself it fails with CUDA error 803, so it goes and the host's is the only one left.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* /usr/local/cuda/compat \
    && ldconfig \
    && python3 -m venv /opt/mixfleet \
    && groupadd --gid 10001 mixfleet \
    && useradd --create-home --uid 10001 --gid 10001 mixfleet \
    && install -d -o mixfleet -g mixfleet /var/lib/mixfleet /home/mixfleet/.cache
ENV PATH=/opt/mixfleet/bin:$PATH

# The dependencies are gigabytes, so they get a layer that a change to the source leaves alone.
WORKDIR /usr/src/mixfleet
COPY pyproject.toml ./
RUN touch README.md \
    && mkdir -p platform/mixfleet \
    && touch platform/mixfleet/__init__.py \
    && pip install --no-cache-dir '.[gpu]'
COPY README.md ./
COPY platform platform
RUN pip install --no-cache-dir --no-deps --force-reinstall .

ENV MIXFLEET_HOME=/var/lib/mixfleet \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    HF_HUB_DISABLE_TELEMETRY=1 \
    DO_NOT_TRACK=1
USER 10001:10001
WORKDIR /home/mixfleet
EXPOSE 8000
# The base image's entry point prints a banner, which would end up in `inventory` and `--json` output.
ENTRYPOINT []
CMD ["mixfleet", "--help"]
