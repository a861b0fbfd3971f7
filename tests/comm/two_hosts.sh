#!/usr/bin/env bash
# Runs a command on two ranks that share only files and a virtual cable, and prints the bytes that
# the first received on it. Start it under `unshare --net --mount --uts`.
set -euo pipefail
if [[ $1 == 10.99.0.2 ]]; then  # mpirun has called this script as its ssh.
  exec ip netns exec second unshare --uts bash -c "hostname second; ${*:2}"
fi
mount -t tmpfs none /run
hostname first
ip netns add second
ip link add cable type veth peer name cable netns second
ip address add 10.99.0.1/24 dev cable
ip -n second address add 10.99.0.2/24 dev cable
for device in lo cable; do
  ip link set "$device" up
  ip -n second link set "$device" up
done
if [[ $(mpirun --version) == *HYDRA* ]]; then  # MPICH's.
  # UCX looks in /sys for this namespace's devices, and passes over one that is still coming up.
  mount -t sysfs none /sys
  until [[ $(ip link show cable; ip -n second link show cable) == *"state UP"*"state UP"* ]]; do
    sleep 0.1
  done
  UCX_TLS=tcp,self UCX_NET_DEVICES=cable mpirun -hosts 10.99.0.1,10.99.0.2 -np 2 -iface cable \
    -launcher rsh -launcher-exec "$0" "$@"
else
  mpirun --host 10.99.0.1,10.99.0.2 --bind-to none --prtemca plm_ssh_agent "$0" \
    --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include cable "$@"
fi
awk '$1 == "cable:" { print $2 }' /proc/net/dev
