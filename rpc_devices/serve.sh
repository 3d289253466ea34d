#!/bin/sh
# Starts the bundle's server: ./serve --tracker HOST:PORT --key KEY --secret-file FILE
# --help lists the other flags.
# A system that cannot run the server would only say "not found", so the reasons are checked here.
refuse() {
    echo "error: $1" >&2
    exit 3
}

if [ "$(getconf LONG_BIT)" != 64 ]; then
    refuse "this system has a 32-bit userland, which cannot run 64-bit code even on a 64-bit kernel; install the 64-bit edition of its operating system"
fi
if [ "$(uname -m)" != @ARCH@ ]; then
    refuse "this bundle is for @ARCH@, but this machine is $(uname -m); build one with --arch $(uname -m)"
fi
exec "$(dirname "$0")/rlens-server" "$@"
