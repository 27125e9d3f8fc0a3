# docker build -f Containerfile -t mountwright:dev .     (or podman; amd64 or arm64)
#
# `cargo xtask image` runs this file too, but replaces the stage `build` with files that it
# builds on the host. Keep the cargo commands in step with crates/lab/src/image.rs.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo rustc --release --locked --package=mountwright --bin=mountwright \
        -- -C target-feature=+crt-static \
    && cargo build --release --locked --package=mountwright-nfs-sync \
    && install -D --target-directory=/out target/release/mountwright target/release/libmountwright_nfs_sync.so

FROM debian:trixie-slim
# Debian 13's own NFS-Ganesha, 6.5, fails the requests for directory delegations of Linux 6.19 and later.
# We read restic's exit codes and messages as 0.18 gives them, so a base with another must fail here.
# Installing lvm2 scans the builder's disks, and saves their volume groups in the image. The filter stops that.
RUN echo 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie-backports main' \
        >/etc/apt/sources.list.d/backports.list \
    && apt-get update \
    && mkdir /tmp/lvm && echo 'devices { global_filter = ["r|.*|"] }' >/tmp/lvm/lvm.conf \
    && LVM_SYSTEM_DIR=/tmp/lvm apt-get install --yes --no-install-recommends \
        ca-certificates e2fsprogs lvm2 'restic=0.18.*' rsync thin-provisioning-tools xfsprogs \
        nfs-ganesha/trixie-backports nfs-ganesha-vfs/trixie-backports \
    && ln -sf /proc/self/mounts /etc/mtab \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/* /tmp/lvm
LABEL org.opencontainers.image.title="Mountwright" \
      org.opencontainers.image.description="Storage for Kubernetes on your own machines" \
      org.opencontainers.image.licenses="Apache-2.0"
USER 65532
ENTRYPOINT ["/usr/local/bin/mountwright"]
COPY --from=build /out/libmountwright_nfs_sync.so /usr/local/lib/
# Last, so that a new binary rebuilds only this layer.
COPY --from=build /out/mountwright /usr/local/bin/mountwright
