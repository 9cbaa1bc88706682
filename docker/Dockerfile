# From the project's folder:
#   docker build --file docker/Dockerfile --target cuda --tag lsm:cuda .
#   docker build --file docker/Dockerfile --target cpu --tag lsm:cpu .
# torch's CUDA wheels bring their own libraries, so both images have one base. The host supplies the driver.

# The user's id should be yours, so that you own what a run writes to a mounted folder.
ARG UID=1000

FROM python:3.11-slim-bookworm AS base
ARG UID
RUN useradd --create-home --no-log-init --uid "$UID" lsm \
    && install --directory --owner lsm /work /work/runs \
    && python -m venv /opt/lsm
ENV PATH=/opt/lsm/bin:$PATH PYTHONUNBUFFERED=1
COPY constraints.txt /src/
WORKDIR /work
ENTRYPOINT ["python", "-m"]
CMD ["lsm.fit", "--help"]

FROM base AS cpu
ARG UID
RUN pip install --no-cache-dir --no-deps --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
COPY . /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[examples,formats]"
USER $UID

FROM base AS cuda
ARG UID
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch==2.13.0
COPY . /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[examples,formats]"
USER $UID
