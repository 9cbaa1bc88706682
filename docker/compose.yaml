# From the project's folder:
#   docker compose --file docker/compose.yaml run --rm cuda lsm.fit --config nri/default --data.path data/tracks.csv
name: lsm

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  args:
    UID: ${LSM_UID:-1000}

x-service: &service
  init: true
  # Time to save after `docker stop`.
  stop_grace_period: 2m
  environment:
    - WANDB_API_KEY
    - WANDB_MODE
    - WANDB_PROJECT
  volumes:
    # Docker would create a missing folder as root's, and the image's user could not write to it.
    - { type: bind, source: "${LSM_INPUTS:-../data}", target: /work/data, read_only: true, bind: { create_host_path: false } }
    - { type: bind, source: "${LSM_RUNS:-../runs}", target: /work/runs, bind: { create_host_path: false } }

services:
  cpu:
    <<: *service
    image: lsm:cpu
    build: { <<: *build, target: cpu }
  cuda:
    <<: *service
    image: lsm:cuda
    build: { <<: *build, target: cuda }
    # NCCL passes gradients between GPUs through shared memory.
    shm_size: 4gb
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
