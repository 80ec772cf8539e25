#!/usr/bin/env bash
# Run the commands of the plan in docs/distributed.md, at small size, on two simulated hosts.
#
# Each host is a network namespace with two ranks, and its own name, processes, /tmp and 1 MB
# /dev/shm. One virtual cable joins the hosts, and another leads from each to an S3 server in a third
# namespace. They reach nothing else, and have no folder in common that they write to.
# Needs root, `ip`, `unshare` and the dev extra:  sudo scripts/two_hosts.sh
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$PWD/.venv/bin/python}
work=$(mktemp -d -p /var/tmp)
hosts=("hookline-$$-0" "hookline-$$-1")
server=hookline-$$-s3
export OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 HOOKLINE_TIMEOUT=120 HOOKLINE_LEASE_SECONDS=10
export PYTHONPATH=$PWD

clean_up() {
    for space in "${hosts[@]}" "$server"; do
        ip netns pids "$space" | xargs -r kill -9 || true
        ip netns delete "$space" || true
    done
    rm -rf "$work"
}
trap clean_up EXIT

for space in "${hosts[@]}" "$server"; do
    ip netns add "$space"
    ip -n "$space" link set lo up
done
ip link add cable netns "${hosts[0]}" type veth peer name cable netns "${hosts[1]}"
for node in 0 1; do
    ip -n "${hosts[node]}" address add "192.0.2.$((node + 1))/24" dev cable
    ip link add uplink netns "${hosts[node]}" type veth peer name "node$node" netns "$server"
    ip -n "${hosts[node]}" address add "198.51.100.1$node" peer 198.51.100.1 dev uplink
    ip -n "$server" address add 198.51.100.1 peer "198.51.100.1$node" dev "node$node"
    ip -n "${hosts[node]}" link set cable up
    ip -n "${hosts[node]}" link set uplink up
    ip -n "$server" link set "node$node" up
done
# PyTorch looks its peers up by their IPv6 form too, and there is no name server here.
printf '%s\n' "127.0.0.1 localhost" {,::ffff:}"192.0.2.1 node0" {,::ffff:}"192.0.2.2 node1" \
    >"$work/hosts"

coproc S3 { ip netns exec "$server" "$python" -m tests.buckets --host 198.51.100.1; }
read -r endpoint bucket <&"${S3[0]}"
unset "${!AWS_@}" {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
export AWS_ENDPOINT_URL=$endpoint AWS_ACCESS_KEY_ID=dummy AWS_SECRET_ACCESS_KEY=dummy
export AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null

# on_host NODE ARGUMENTS...: that host's half of `torchrun -m hookline ARGUMENTS...`.
on_host() {
    ip netns exec "${hosts[$1]}" unshare --mount --uts --pid --fork --kill-child --mount-proc \
        sh -ec 'hostname "$1"; mount --bind "$2/hosts" /etc/hosts
                mount -t tmpfs -o size=1m tmpfs /dev/shm; mount -t tmpfs tmpfs /tmp
                cp -r "$2/inputs/." /tmp; mount -t tmpfs tmpfs /var/tmp
                cd /tmp; shift 2; exec "$@"' sh "node$1" "$work" \
        env GLOO_SOCKET_IFNAME=cable "$python" -m torch.distributed.run --nnodes 2 \
        --node-rank "$1" --nproc-per-node 2 --master-addr node0 -m hookline "${@:2}"
}

on_both() {
    on_host 1 "$@" &
    local other=$! status=0
    on_host 0 "$@" || status=$?
    wait $other && return $status
}

alone() { (cd "$work/inputs" && ip netns exec "$server" "$python" "$@"); }

# The bytes that host 1 has sent to host 0, sent to the bucket and received from the bucket.
traffic() {
    ip netns exec "${hosts[1]}" \
        cat /sys/class/net/{cable/statistics/tx,uplink/statistics/{tx,rx}}_bytes | xargs
}

# measured NAME ARGUMENTS...: run on both hosts, and note the traffic before and after.
measured() {
    local before
    before=$(traffic)
    on_both "${@:2}"
    echo "$1 $before $(traffic)" >>"$work/traffic"
}

"$python" -m scripts.small_plan prepare "$work/inputs"
text=(--model model --data text --site transformer.h.0 --tokens 400000 --context 128 --pack --dtype bf16)
coder=(--latents 512 --k 8 --batch-size 2048)
live=(run --live "${text[@]}" "${coder[@]}" --buffer 32768)

echo "== Live"
measured live "${live[@]}" --out "$bucket/live"

echo "== Live, with both hosts killed after the first checkpoint"
on_both "${live[@]}" --checkpoint-every 40 --out "$bucket/killed" 2>/dev/null &
job=$!
alone -m scripts.small_plan await_checkpoint "$bucket/killed/sae"
for host in "${hosts[@]}"; do ip netns pids "$host" | xargs -r kill -9 2>/dev/null || true; done
wait $job || true
alone -m scripts.small_plan note_checkpoint "$bucket/killed/sae" "$work/checkpoint"
on_both "${live[@]}" --out "$bucket/killed" 2>&1 | grep "Resuming .*sae"

echo "== Through a store"
measured collect collect "${text[@]}" --out "$bucket/store"
train=(train "$bucket/store" "${coder[@]}" --tuning order=blocked --tuning memory_budget=1e8)
measured train "${train[@]}" --rows 370000 --out "$bucket/sae"
measured twice "${train[@]}" --rows 740000 --out "$bucket/two-passes"
on_both report "$bucket/sae" "$bucket/store" --out "$bucket/report.html"

echo "== Rows in the ranks' memories, which two hosts can divide but not share"
short=(train "$bucket/store" "${coder[@]}" --rows 20480)
on_both "${short[@]}" --memory distributed --out "$bucket/short"
on_both "${short[@]}" --memory shared --out "$bucket/refused" 2>"$work/log" && exit 1
grep -m 1 "do not all see the same shared memory" "$work/log"

echo "== One process"
alone -m hookline "${live[@]}" --out "$bucket/alone/live"
alone -m hookline collect "${text[@]}" --out "$bucket/alone/store"
alone -m hookline "${short[@]}" --out "$bucket/alone/short"

echo "== Comparison"
alone -m scripts.small_plan check "$bucket" "$work"
