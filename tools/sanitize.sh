#!/bin/sh
# Runs checkkernels and the quick tests on a build with AddressSanitizer and UBSan.
# Takes the Python to use, and then any arguments for pytest.
set -eu
python=$1
shift
cd "$(dirname "$0")/.."
root=$PWD
site=$root/build/sanitize/site

checks='-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer'
rm -rf "$site"
instrumented() { CC=gcc CFLAGS="$checks" LDFLAGS="$checks" "$python" "$@"; }
instrumented setup.py --quiet build --build-base build/sanitize --build-lib "$site"
instrumented tools/checkkernels.py --output build/sanitize/checkkernels

# Python itself never frees some memory; the slow suite has its own test for leaks.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:handle_segv=0 PYTHONMALLOC=malloc
build/sanitize/checkkernels --trials 300
export PYTHONPATH="$site"
# C++ extensions throw exceptions, which the sanitizer can only intercept if it sees this early.
preload="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so.6)"
cd "$site"
LD_PRELOAD=$preload "$python" -c "import pyembed; assert pyembed.__file__.startswith('$site')"
LD_PRELOAD=$preload "$python" -m pytest --quiet --capture=sys -p no:cacheprovider "$@" "$root/tests"
