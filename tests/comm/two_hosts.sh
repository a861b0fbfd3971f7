#!/usr/bin/env bash
# Runs a command on two ranks that share only files and a virtual cable, and prints the bytes that
# the first received on it. Start it under `unshare --net --mount --uts`.
set -euo pipefail
if [[ $1 == --as-ssh ]]; then
  exec ip netns exec second unshare --uts bash -c "hostname second; ${*:3}"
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
mpirun --host 10.99.0.1,10.99.0.2 --bind-to none --prtemca plm_ssh_agent "$0 --as-ssh" \
  --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include cable "$@"
awk '$1 == "cable:" { print $2 }' /proc/net/dev
