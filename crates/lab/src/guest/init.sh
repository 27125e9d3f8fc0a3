#!/busybox sh
# shellcheck shell=dash
# A guest's first process. It builds the root filesystem, then hands PID 1 to the job that qemu
# carries. If a step fails, the kernel panics and qemu exits.
set -eu
/busybox mkdir -p /bin /dev /proc /machine /layer /modules /changes /new
/busybox mount -t proc proc /proc
/busybox mount -t devtmpfs devtmpfs /dev
/busybox --install -s /bin
export PATH=/bin

for module in /module-*; do
  # A driver for a processor feature refuses to load where the feature is missing.
  insmod "$module" 2>/dev/null || true
done

over_9p() { # TAG TARGET OPTIONS
  mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$3" "$1" "$2"
}
over_9p machine /machine ro,cache=loose
over_9p layer /layer ro,cache=loose
over_9p modules /modules ro,cache=loose
mount -t tmpfs -o mode=755 tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/modules:/layer:/machine,upperdir=/changes/upper,workdir=/changes/work overlay /new

cd /new
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t devtmpfs devtmpfs dev
mount -t tmpfs -o mode=755 tmpfs run
mkdir -p dev/pts dev/shm run/lock run/guest mnt/guest-disk
mount -t devpts devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr

# Each disk gets its serial number as a second name. Unlike a symbolic link, a hard link is a
# device to whoever copies the devices into a container.
for disk in sys/block/vd*; do
  ln "dev/${disk##*/}" "dev/$(cat "$disk/serial")"
done
# A new sparse file reads as zeroes, so the inode tables need no initialising.
mount -t ext4 -o noinit_itable /dev/system mnt/guest-disk

from_qemu=sys/firmware/qemu_fw_cfg/by_name/opt/lab
if [ -e $from_qemu/shared ]; then
  shared=/new$(cat $from_qemu/shared/raw)
  mkdir -p "$shared"
  # With a write cache, Linux 6.12 can wait for ever for a page's write-back.
  over_9p shared "$shared" cache=none
fi
cat $from_qemu/job/raw >run/guest/job
cp /busybox run/guest/

# The kernel rewrites its own code while it boots, and when its random numbers become ready. An emulated
# processor can go on running the breakpoint that stood there meanwhile, and panic. So the others start only now.
head -c1 dev/random >/dev/null
for switch in sys/devices/system/cpu/cpu[1-9]*/online; do
  [ ! -e "$switch" ] || echo 1 >"$switch"
done

hostname guest
rm -f etc/hosts
echo '127.0.0.1 localhost guest' >etc/hosts
ip link set lo up
mount --make-rshared /new
exec switch_root /new /bin/sh /run/guest/job
