#!/bin/busybox sh
# The first process of test_numa.py's guest. It prints one section for each thing that it tries.
/bin/busybox --install -s /bin
mount -t proc none /proc
mount -t sysfs none /sys
mount -t devtmpfs none /dev
mkdir -p /dev/shm /tmp
ip link set lo up
. /environment

section() { echo "== $1" && shift && "$@" 2>&1; }

# Once step 2 is logged, prints a line for each rank: its threads' CPUs, and its memory policies.
train() {
  out=/tmp/$1 && shift
  "$@" --model=/config.json --data=/text --batch=4 --steps=1000 --out="$out" >"$out.log" 2>&1 &
  until grep -qs '"step": *2,' "$out/metrics.jsonl"; do
    kill -0 $! || { cat "$out.log" && return; }
    sleep 1
  done
  for process in $(pidof turnout); do
    echo rank $(awk '/Cpus_allowed_list/ { print $2 }' /proc/"$process"/task/*/status) \
      $(cut -d ' ' -f 2 /proc/"$process"/numa_maps | sort -u)
  done
  kill -USR1 $(pidof turnout)
  wait
  head -n 2 "$out/metrics.jsonl"
}

section tests turnout_tests --gtest_color=no --gtest_brief=1 --gtest_also_run_disabled_tests \
  --gtest_filter='Numa.*:HostShare.*:DISABLED_TwoNodes.*'
section info turnout info
section taskset taskset f0 turnout info
section places env OMP_PLACES=cores turnout info
section siblings env OMP_PLACES=threads turnout info
section alone train alone turnout train
section one_thread train one_thread taskset 1 turnout train
section ranks train ranks mpirun -np 2 --bind-to none turnout train
section bound_ranks train bound_ranks mpirun -np 2 --map-by core --bind-to core turnout train
echo "== end"
poweroff -f
