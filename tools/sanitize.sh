#!/bin/sh
# Runs the quick tests on a build with AddressSanitizer and UBSan. Takes the Python to use.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A copy, so that no object file is shared with the ordinary build.
cd "$root"
mkdir "$work/source"
tar -c --exclude='*.so' setup.py pyproject.toml README.md pyembed | tar -x -C "$work/source"
checks='-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer'
CC=gcc CFLAGS="$checks" LDFLAGS="$checks" \
    "$1" -m pip install --quiet --no-deps --target "$work/site" "$work/source"

# Python itself never frees some memory; tests/slow has its own test for leaks.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:handle_segv=0 PYTHONMALLOC=malloc
export PYTHONPATH="$work/site"
# C++ extensions throw exceptions, which the sanitizer can only intercept if it sees this early.
preload="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so.6)"
cd "$work"
LD_PRELOAD=$preload "$1" -c "import pyembed; assert pyembed.__file__.startswith('$work')"
LD_PRELOAD=$preload "$1" -m pytest --quiet --capture=sys -p no:cacheprovider "$root/tests"
