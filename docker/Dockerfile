# From the repository's root:
#   docker build -f docker/Dockerfile -t heedful .                           for NVIDIA hosts
#   docker build -f docker/Dockerfile -t heedful --build-arg DEVICE=cpu .    without CUDA
# See docs/deployment.md.
ARG DEVICE=cuda

FROM python:3.11.13-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
COPY docker/constraints.txt /opt/constraints.txt

# PyTorch's wheels bring their own CUDA libraries, and the NVIDIA Container Toolkit brings the driver.
FROM base AS cuda
# Triton compiles its launchers with a C compiler at run time. Debian withdraws superseded builds, so these aren't pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --constraint /opt/constraints.txt torch==2.11.0
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS cpu
RUN pip install --constraint /opt/constraints.txt --extra-index-url https://download.pytorch.org/whl/cpu torch==2.13.0+cpu

# hadolint ignore=DL3006
FROM ${DEVICE}
ARG DEVICE
# "[replicas]" adds Ray Serve.
ARG EXTRAS=""
# hadolint ignore=DL3042
RUN --mount=target=/source,rw pip install --constraint /opt/constraints.txt --no-build-isolation "/source${EXTRAS}"

RUN useradd --uid 1000 --create-home heedful \
    && install --directory --owner heedful /models /models/hub /kernels
USER 1000
WORKDIR /home/heedful
VOLUME ["/models", "/kernels"]
ENV HEEDFUL_HOST=0.0.0.0 \
    HEEDFUL_PORT=8000 \
    HEEDFUL_DEVICE=${DEVICE} \
    HF_HUB_CACHE=/models/hub \
    TRITON_CACHE_DIR=/kernels
EXPOSE 8000

# The first start on a GPU compiles the kernels before it answers.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD ["python", "-c", "import httpx, os; httpx.get('http://127.0.0.1:%s/health' % os.environ['HEEDFUL_PORT'], trust_env=False).raise_for_status()"]
ENTRYPOINT ["heedful"]
CMD ["serve"]
