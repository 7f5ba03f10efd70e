#!/bin/sh
# Two deployed rounds on loopback, with the full-size network taking one small step: the time of each round, and the
# peak memory of the coordinator with its SuperLink and Caddy. DATA is FeTS 2021, or part of it.
#   benchmarks/deployed.sh DATA WORKSPACE "SITE..." [--set KEY=VALUE]...
set -eu
data=$1 workspace=$2 sites=$3
shift 3
fedseg federate "$workspace/federation" --address 127.0.0.1:8443 $(printf -- '--site %s ' $sites) > /dev/null
for site in $sites; do
    fedseg join "$workspace/federation/kits/$site" --data "$data" --set runtime.threads=1 \
        --set privacy.secure_aggregation=false 2> "$workspace/$site.log" &
done
python -m benchmarks.measure fedseg serve fets-federated --federation "$workspace/federation" --out "$workspace/run" \
    --set data.spacing=2.0 --set training.rounds=2 --set training.steps=1 --set training.patch=32 \
    --set privacy.secure_aggregation=false "$@"
grep -o '"seconds":[0-9.]*' "$workspace/run/metrics.jsonl"
wait
