# The `lockstead` command, with the curl that examples/sidecar.yaml probes it with.
#   docker build --tag lockstead:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package lockstead-cli

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 65532 --group 65532 /data
COPY --from=build /source/target/release/lockstead /usr/local/bin/
USER 65532:65532
WORKDIR /data
ENTRYPOINT ["lockstead"]
CMD ["--help"]
