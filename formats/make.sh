#!/usr/bin/env bash
# Stores what this version writes, for every later one to open: formats/make.sh NAME.
# Run it as root, once for each new format. Never change or remove a directory that it has made.
set -euo pipefail
cd "$(dirname "$0")/.."
out=$PWD/formats/${1:?name the new directory, such as 2}
mkdir "$out"

cargo xtask lab up --nodes 1 --guest
trap 'cargo xtask lab down' EXIT
cargo xtask lab install
kubectl() { cargo xtask lab run kubectl "$@"; }

kubectl apply -f formats/workload.yaml
kubectl wait --for=jsonpath='{.status.phase}'=Succeeded --timeout=10m pod/files pod/lvm
kubectl wait --for=condition=Ready --timeout=5m nfsshare/stored nodedirectory/stored storageclassprofile/stored
kubectl apply -f formats/copies.yaml
kubectl wait --for=jsonpath='{.status.readyToUse}'=true --timeout=5m volumesnapshots --all
kubectl wait --for=jsonpath='{.status.phase}'=Bound --timeout=5m pvc --all
kubectl get -A -o json mountwright,persistentvolumes,volumesnapshotcontents | tr -s ' \n' ' ' > "$out/objects.json"
kubectl delete pod/files pod/lvm nfsshare/stored
for node in node1 node2; do
    while cargo xtask lab on $node grep -q globalmount /proc/mounts; do sleep 1; done
done
cargo xtask lab on node2 sh -c 'vgchange --activate=n; sync'

pack() { tar --sparse --numeric-owner -C "$2" -cf - "${@:3}" | xz -9e > "$out/$1"; }
pack files.tar.xz target/lab/node1/disk/srv pool
pack lvm.tar.xz target/lab/node2 scratch0.img scratch1.img
