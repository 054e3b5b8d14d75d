#!/bin/bash
# Runs job.yaml, and leaves in output/ what `build-images test --collect` reads. Arguments go to kubectl.
set -euo pipefail
cd "$(dirname "$0")"
kubectl=(kubectl --context=production --namespace=training "$@")
rm -rf output
mkdir output
trap '"${kubectl[@]}" delete job,service,configmap selftest-a8398d4f --ignore-not-found --cascade=foreground --timeout=90s' EXIT
"${kubectl[@]}" create --filename=job.yaml
while ((SECONDS < 1830)); do
  conditions=$("${kubectl[@]}" get job selftest-a8398d4f --output='jsonpath={.status.conditions[*].type}' || true)
  [[ $conditions =~ Complete|Failed ]] && break
  sleep 2
done
"${kubectl[@]}" get jobs,pods --selector=build-images.io/job=selftest-a8398d4f --output=json > output/state.json
"${kubectl[@]}" get events --no-headers --sort-by=.lastTimestamp --output=custom-columns=A:.involvedObject.name,B:.type,C:.reason,D:.message | grep '^selftest-a8398d4f' > output/events.txt || true
for pod in $("${kubectl[@]}" get pods --selector=build-images.io/job=selftest-a8398d4f --output=name); do
  # An empty file would be read as a test that printed nothing.
  log=output/${pod#pod/}.log
  "${kubectl[@]}" logs "$pod" --container=selftest > "$log" || rm "$log"
done
