#!/usr/bin/env bash
# Installs what the tests between hosts take from Debian, if we are root. Without it, some are
# skipped, which CI does not allow.
set -euo pipefail

if [[ $(id -u) == 0 ]] && command -v apt-get >/dev/null &&
    ! dpkg --status iproute2 libucx0 >/dev/null 2>&1; then
    apt-get update -qq
    apt-get install -qqy --no-install-recommends iproute2 libucx0 >/dev/null
fi
