#!/usr/bin/env bash
# Installs what is in dist/, and the committed source, as a user would: into a new environment
# outside the checkout, on the oldest torch that we support and on the newest. Runs the demo on each.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset VIRTUAL_ENV PYO3_PYTHON

for torch in 'torch==2.10.*' torch; do
  "${PYTHON:-python3}" -m venv --clear env
  env/bin/pip install --quiet "$torch" numpy
  for source in "file://$(ls "$checkout"/dist/*.whl)" "file://$(ls "$checkout"/dist/*.tar.gz)" \
    "git+file://localhost$checkout"; do
    echo "== $source on torch $(env/bin/python -c 'import torch; print(torch.__version__)')"
    env/bin/pip install --quiet "shmem-ops[ucx] @ $source"
    env/bin/shmem-ops demo | tee demo.txt
    # On one host, and on two.
    [[ $(grep -c 'ran fused' demo.txt) == 2 ]]
    env/bin/pip uninstall --quiet --yes shmem-ops
  done
done
