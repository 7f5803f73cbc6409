#!/usr/bin/env bash
# Runs the drop-ins' tests on the oldest and the newest torch, Megatron-core and transformers, all with
# the extension that is built in this checkout. Arguments go to pytest.
#   RELEASES    where the environments are made and kept (.venv/releases)
#   ONLY        "oldest" or "newest" (both)
#   PYTHON_NEW  Python 3.12 or later, which Megatron-core needs from 0.17 on (uv finds or fetches one)
set -euo pipefail
cd "$(dirname "$0")/.."
releases=${RELEASES:-.venv/releases}
unset VIRTUAL_ENV
export LLAMA_BACKEND=${LLAMA_BACKEND:-inductor}

for name in ${ONLY:-oldest newest}; do
  if [ "$name" = oldest ]; then
    base=${PYTHON:-python3} megatron='megatron-core==0.12.*'
    packages=('torch==2.10.*' 'transformers==5.16.0')
  else
    base=${PYTHON_NEW:-3.12} megatron=megatron-core
    packages=(--upgrade torch transformers torchao)
  fi
  python=$releases/$name/bin/python
  [ -x "$python" ] || uv venv --quiet --python "$base" "$releases/$name"
  uv pip install --quiet --python "$python" "${packages[@]}" accelerate einops numpy pytest setuptools
  # Its older releases ask for CUDA tools that the tests do not use.
  uv pip install --quiet --python "$python" --upgrade --no-deps "$megatron"
  echo "== $name: $("$python" --version)"
  uv pip freeze --quiet --python "$python" | grep -E '^(torch|transformers|megatron-core)[= ]' || true
  PYTHONPATH=torch-ext/python "$python" -m pytest tests/integrations tests/backend/test_training.py \
    --ignore tests/integrations/test_examples.py -k 'not twin and not torch_npus_schema' "$@"
done
