# Training, on CPU or CUDA. From the repository's root:
#   docker build -f export/Dockerfile -t foldstream-train:0.2.4 .
#   docker run --user "$(id -u)" -v "$PWD:/data" foldstream-train:0.2.4 train posts.csv --out bundle ...
FROM python:3.11-slim-bookworm
ARG EXTRAS=train
COPY . /source
RUN pip install --no-cache-dir "/source[${EXTRAS}]"
USER 10001
# Under any user id, torch finds a name and the encoder's download has a home.
ENV USER=foldstream HF_HOME=/tmp/huggingface
WORKDIR /data
ENTRYPOINT ["foldstream"]
