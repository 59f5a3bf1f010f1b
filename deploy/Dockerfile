# One image for the driver, the scheduler and the workers. From the top of a clone:
#   docker build -f deploy/Dockerfile -t sepdask .
FROM python:3.12-slim

COPY . /opt/sepdask
RUN pip install --no-cache-dir "/opt/sepdask[cloud]" \
    && useradd --uid 1000 --no-create-home --home-dir /tmp sepdask

# Compiled kernels are cached under /tmp, the only folder that has to be writable.
ENV XDG_CACHE_HOME=/tmp/cache
USER 1000
WORKDIR /tmp
CMD ["sepdask", "--help"]
