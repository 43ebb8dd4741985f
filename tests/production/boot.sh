#!/bin/bash
# Boots systemd as process 1 of the fresh namespaces that this runs in. See host.py.
# Usage: boot.sh EMPTY-DIRECTORY FILES NAME [SOURCE TARGET]...
set -euo pipefail
root=$1 files=$2 name=$3
shift 3
[ $$ = 1 ] || { echo "$0 must be process 1 of its own namespaces" >&2; exit 1; }

bind_read_only() {
    mkdir -p "$2"
    mount --bind "$1" "$2"
    mount -o remount,bind,ro "$2"
}

umask 022
mount --make-rprivate /
mount -t tmpfs -o mode=755 root "$root"
cd "$root"
mkdir dev etc home mnt opt proc root run sbin srv sys var var/log var/lib
mkdir -m 1777 tmp var/tmp
for merged in bin lib lib64; do ln -s "usr/$merged" "$merged"; done
cp -a "$files/." .
cp /etc/ld.so.cache etc
while [ $# -gt 0 ]; do
    bind_read_only "$1" ".$2"
    shift 2
done

bind_read_only /usr usr
for hidden in usr/lib/systemd/{system,system-generators,system-environment-generators} usr/local; do
    mount -t tmpfs -o mode=755 hidden "$hidden"
done
mkdir usr/local/bin
mount -t proc proc proc
bind_read_only proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 dev dev
cp -a /dev/{null,zero,full,random,urandom,tty,fuse} dev
mkdir dev/pts
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s ../run var/run
hostname "$name"

mkdir old
pivot_root . old
umount --lazy /old
rmdir /old
# As systemd does outside a container. The new groups of peers include nothing of this machine.
mount --make-rshared /
exec env -i container=other \
    SYSTEMD_UNIT_PATH=/etc/systemd/system:/run/systemd/system:/run/fstab:/etc/base \
    setpriv --bounding-set -sys_time,-sys_module,-sys_boot,-syslog,-audit_control,-audit_read \
    /usr/lib/systemd/systemd --unit=multi-user.target
