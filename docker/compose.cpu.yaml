# For a host without a GPU. Name it after compose.yaml: -f docker/compose.yaml -f docker/compose.cpu.yaml
services:
  heedful:
    build:
      args:
        DEVICE: cpu
    deploy: !reset null
