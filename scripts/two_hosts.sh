#!/usr/bin/env bash
# Collect and train on two simulated hosts, and compare the results with one process's.
#
# Each host is a network namespace with its own name, processes and 1 MB /dev/shm. The two are
# joined by one virtual cable and reach nothing else. They share the working folder, as a cluster's
# hosts share a file system. Needs root, `ip` and `unshare`:  sudo scripts/two_hosts.sh
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-.venv/bin/python}
work=$(mktemp -d)
hosts=("hookline-$$-0" "hookline-$$-1")
export OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 HOOKLINE_TIMEOUT=120 PYTHONPATH=$PWD

clean_up() {
    for host in "${hosts[@]}"; do
        ip netns pids "$host" | xargs -r kill -9 || true
        ip netns delete "$host" || true
    done
    rm -rf "$work"
}
trap clean_up EXIT

for host in "${hosts[@]}"; do ip netns add "$host"; done
ip link add cable netns "${hosts[0]}" type veth peer name cable netns "${hosts[1]}"
for node in 0 1; do
    ip -n "${hosts[node]}" address add "192.0.2.$((node + 1))/24" dev cable
    ip -n "${hosts[node]}" link set lo up
    ip -n "${hosts[node]}" link set cable up
done
# PyTorch looks its peers up by their IPv6 form too, and there is no name server here.
printf '%s\n' "127.0.0.1 localhost" {,::ffff:}"192.0.2.1 node0" {,::ffff:}"192.0.2.2 node1" \
    >"$work/hosts"

# on_host NODE ARGUMENTS...: that host's half of `torchrun ARGUMENTS...`.
on_host() {
    ip netns exec "${hosts[$1]}" unshare --mount --uts --pid --fork --kill-child --mount-proc \
        sh -ec 'hostname "$1"; mount --bind "$2" /etc/hosts; shift 2
                mount -t tmpfs -o size=1m tmpfs /dev/shm; exec "$@"' sh "node$1" "$work/hosts" \
        env GLOO_SOCKET_IFNAME=cable "$python" -m torch.distributed.run --nnodes 2 \
        --node-rank "$1" --nproc-per-node 1 --master-addr node0 --master-port 29500 "${@:2}"
}

on_both() {
    on_host 1 "$@" &
    on_host 0 "$@"
    wait $!
}

collect=(-m hookline collect --model "$work/model" --data "$work/corpus.jsonl" --batch-size 8)
train=(-m hookline train --latents 128 --k 4 --rows 5120 --batch-size 256)
"$python" -c "from tests import tiny; tiny.gpt2('$work/model'); tiny.corpus('$work', 400)"

echo "== One process"
"$python" "${collect[@]}" --out "$work/store-1"
"$python" "${train[@]}" "$work/store-1" --out "$work/sae-1"

echo "== Two hosts"
on_both "${collect[@]}" --out "$work/store-2"
on_both "${train[@]}" "$work/store-2" --out "$work/sae-2" --memory distributed

echo "== Two hosts must refuse shared memory"
if on_both "${train[@]}" "$work/store-2" --out "$work/refused" --memory shared 2>"$work/log"; then
    exit 1
fi
grep -m 1 "do not all see the same shared memory" "$work/log"

echo "== Comparison"
"$python" - "$work" <<'PYTHON'
import sys

import torch

import hookline as hl

one, two = (hl.open_store(f"{sys.argv[1]}/store-{n}") for n in (1, 2))
two.verify()
assert one.columns == two.columns
for name in one.columns:
    assert torch.equal(one[name][:], two[name][:]), name
print(f"All {len(one):,} rows are identical.")

one, two = (hl.SparseAutoencoder.load(f"{sys.argv[1]}/sae-{n}").state_dict() for n in (1, 2))
torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-4)
print(f"The weights differ by at most {max((one[n] - two[n]).abs().max() for n in one):.1e}.")
PYTHON
echo "$(ip netns exec "${hosts[1]}" cat /sys/class/net/cable/statistics/tx_bytes) bytes left host 1."
