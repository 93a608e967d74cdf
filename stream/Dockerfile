# The service, without torch. From the repository's root:
#   docker build -f stream/Dockerfile -t foldstream:0.2.4 .
#   docker build -f stream/Dockerfile -t foldstream:0.2.4-cuda --build-arg EXTRAS=registry,gpu .
# The gpu extra brings CUDA and cuDNN as wheels, and the container runtime brings the driver.
FROM python:3.11-slim-bookworm
ARG EXTRAS=registry
COPY . /source
RUN pip install --no-cache-dir "/source[${EXTRAS}]" \
    && useradd --uid 10001 --create-home foldstream \
    && install -d -o foldstream /state
USER 10001
ENV FOLDSTREAM_STATE_DIR=/state FOLDSTREAM_HTTP=0.0.0.0:8066 NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8066
ENTRYPOINT ["foldstream"]
