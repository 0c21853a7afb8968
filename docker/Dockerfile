# For NVIDIA hosts. From the repository's root:
#   docker build -f docker/Dockerfile -t heedful .
#   docker run --gpus all -p 127.0.0.1:8000:8000 heedful
# PyTorch's wheels bring their own CUDA libraries, and the NVIDIA Container Toolkit brings the driver.
FROM python:3.12-slim-bookworm

# Triton compiles its launchers with a C compiler at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

RUN pip install --no-cache-dir torch==2.11.0
RUN --mount=target=/source,rw pip install --no-cache-dir /source

RUN useradd --create-home heedful
USER heedful
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["heedful"]
CMD ["serve", "--host", "0.0.0.0", "--device", "cuda"]
