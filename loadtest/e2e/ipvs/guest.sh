# Runs a command as root in an emulated machine on one of Debian's kernels, which have modules that this
# machine's may lack. The guest has no network card, sees this machine's files read-only, and has the
# directory PROGRAMS at /mnt.
#
# usage: guest.sh KERNEL PROGRAMS COMMAND...      (KERNEL is a directory of $IMDS_TOOLS)
set -euo pipefail
kernel=$IMDS_TOOLS/$1 programs=$2
shift 2
release=$(basename "$kernel"/lib/modules/*)
cd "$(mktemp -d)"

mkdir -p root/{bin,sbin,lib,proc,host,early}
cp "$IMDS_TOOLS/bin/busybox" root/bin/
# With these two, the guest's kernel loads any module that it comes to need.
ln -s ../bin/busybox root/sbin/modprobe
ln -s "/host$kernel/lib/modules" root/lib/modules
# The ones that lead to /host must be there before it. The proxy's would take a second each from there.
# kube-proxy expects to find connection tracking loaded.
early=$(modprobe --dirname "$kernel" --set-version "$release" --show-depends --all virtio_pci 9pnet_virtio 9p \
  crc32c_generic nf_conntrack nf_tables nft_tproxy nft_reject_ipv4 nft_reject_ipv6 |
  awk '$1 == "insmod" && !listed[$2]++ {print $2}')
# shellcheck disable=SC2086 # one word a module
cp $early root/early/

cat >root/init <<INIT
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
for module in $(echo "$early" | xargs -n1 basename | xargs); do insmod /early/\$module; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=262144 host /host
mount --bind "/host$programs" /host/mnt
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs tmpfs /host/run
chroot /host /usr/bin/env -i PATH="$PATH" IMDS_TOOLS="$IMDS_TOOLS" CI=true ${*@Q}
echo "the guest's command ended with \$?"
poweroff -f
INIT
chmod +x root/init
(cd root && find . | busybox cpio -o -H newc) >initramfs

qemu-system-x86_64 -accel tcg -smp 2 -m 1536 -nodefaults -nic none -display none -serial stdio -no-reboot \
  -kernel "$kernel/boot/vmlinuz-$release" -initrd initramfs -append 'console=ttyS0 quiet panic=-1 mitigations=off no_timer_check' \
  -virtfs local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap </dev/null | tee console
grep -q "the guest's command ended with 0" console
