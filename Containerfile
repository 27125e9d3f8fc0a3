# docker build -f Containerfile -t mountwright:dev .     (or podman; amd64 or arm64)
#
# `cargo xtask image` runs this file too, but replaces the stage `build` with a binary that it
# builds on the host. Keep the cargo command in step with crates/lab/src/image.rs.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo rustc --release --locked --package=mountwright --bin=mountwright \
        -- -C target-feature=+crt-static \
    && install -D target/release/mountwright /out/mountwright

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends e2fsprogs lvm2 thin-provisioning-tools xfsprogs \
        ca-certificates nfs-ganesha nfs-ganesha-vfs \
    && ln -sf /proc/self/mounts /etc/mtab \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/*
LABEL org.opencontainers.image.title="Mountwright" \
      org.opencontainers.image.description="Storage for Kubernetes on your own machines" \
      org.opencontainers.image.licenses="Apache-2.0"
USER 65532
ENTRYPOINT ["/usr/local/bin/mountwright"]
# Last, so that a new binary rebuilds only this layer.
COPY --from=build /out/mountwright /usr/local/bin/mountwright
