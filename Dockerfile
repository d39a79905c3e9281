# One image for every service, as the driver and the workers must have the same versions. PyPI's torch brings CUDA.
FROM python:3.11-slim-bookworm

# The compiler builds the CPU kernels now, and Triton's launchers when a GPU first runs them.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

COPY . /tmp/halograph
RUN pip install --no-cache-dir --constraint /tmp/halograph/constraints.txt '/tmp/halograph[postgres,s3]' \
    && rm -rf /tmp/halograph

# A new volume takes the owner of the folder that it covers.
RUN useradd --create-home --uid 1000 halograph && install --directory --owner halograph /workspace /artifacts
USER halograph
WORKDIR /home/halograph
CMD ["halograph", "--help"]
