# Helpers shared by the scripts.
# shellcheck shell=bash

say() { echo "$*" >&2; }

die() {
  say "${0##*/}: $*"
  exit 1
}

has() { command -v "$1" >/dev/null; }

port_is_free() { ! (: <"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

find_conda() { type -P micromamba || type -P mamba || type -P conda; }

has_conda() { find_conda >/dev/null; }

# conda_install PREFIX PACKAGE...: standard output stays free for the caller's own answer.
conda_install() {
  "$(find_conda)" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}" >&2
}

need_rust() {
  # rustup's folder is not on PATH until the next login.
  has cargo || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  has cargo || die "cargo is missing: install Rust from https://rustup.rs"
  has cc || die "a C compiler is missing: install build-essential, or your system's equivalent"
}
