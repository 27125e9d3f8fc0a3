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
kubectl wait --for=condition=Ready --timeout=5m pod/slow-files pod/slow-lvm
kubectl apply -f formats/backups.yaml
kubectl wait --for=condition=Ready --timeout=5m volumebackup/ext4 volumebackup/raw
kubectl wait --for=jsonpath='{.status.phase}'=Bound --timeout=5m pvc/ext4.backup
kubectl apply -f formats/moves.yaml
kubectl wait --for=condition=Ready --timeout=5m volumemove/done volumerestore/done
for restore in files lvm; do
    kubectl wait --for=jsonpath='{.status.phase}'=Stopping --timeout=5m volumerestore/$restore
done
until [ "$(grep -rl --include='*.json' successor target/lab/node1/disk/srv/pool | wc -l)" = 2 ]; do sleep 1; done
until cargo xtask lab on node2 lvs -o tags thin | grep -q successor; do sleep 1; done
kubectl get -A -o json -l '!foreign' mountwright,persistentvolumes,volumesnapshotcontents | tr -s ' \n' ' ' > "$out/objects.json"
kubectl delete pod/files pod/lvm nfsshare/stored
# With no controller, the two restores stay where they are.
kubectl -n mountwright delete deployments --all --cascade=foreground
for pod in slow-files slow-lvm; do
    kubectl exec $pod -- touch /dev/shm/stop
done
for node in node1 node2; do
    while cargo xtask lab on $node grep -q globalmount /proc/mounts; do sleep 1; done
done
cargo xtask lab on node2 sh -c 'vgchange --activate=n; sync'

pack() { tar --sparse --numeric-owner -C "$2" -cf - "${@:3}" | xz -9e > "$out/$1"; }
pack files.tar.xz target/lab/node1/disk/srv pool
pack lvm.tar.xz target/lab/node2 scratch0.img scratch1.img
pack repository.tar.xz target/lab/node1/disk/srv repository
