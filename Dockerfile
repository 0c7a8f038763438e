# Runs the pipeline, on a GPU when given `--gpus all`. See docs/docker.md.
FROM python:3.14-slim-bookworm

# Debian drops superseded versions, so a pinned git would break the build at its next fix.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home fewsight

# The CUDA libraries come as wheels, and the container runtime adds the driver.
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
COPY requirements.txt /build/
RUN pip install --no-cache-dir --requirement /build/requirements.txt
COPY . /build/
RUN pip install --no-cache-dir --no-deps /build

# `--user` may name an id that has no account: it still needs a name and a home to write in.
RUN install -d -m 1777 /home/fewsight && install -d -o 1000 -g 1000 /project
ENV HOME=/home/fewsight USER=fewsight NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000:1000

# The two synthetic studies, for when no project is mounted here.
WORKDIR /project
RUN cp -R /build/.dvc /build/.dvcignore /build/.gitignore /build/dvc.yaml /build/params.yaml \
        /build/src . \
    && git init --quiet --initial-branch main
CMD ["dvc", "repro"]
