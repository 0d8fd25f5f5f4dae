# Finds a PostgreSQL server, version 15 or later, or installs one into a cache folder.
# shellcheck shell=bash
#
# find_postgres sets postgres_bin, the folder of its programs.
# shellcheck disable=SC2034

# Root's home is closed to the user that the server then runs as.
if ((EUID == 0)); then postgres_cache=/var/cache/holdover; else postgres_cache=${XDG_CACHE_HOME:-$HOME/.cache}; fi

try_postgres() {
  local version
  [[ -x $1/initdb && -x $1/psql ]] && version=$("$1/postgres" --version) || return
  [[ $version =~ \ ([0-9]+) ]] && ((BASH_REMATCH[1] >= 15)) && postgres_bin=$1
}

find_postgres() {
  local server folder prefix=$postgres_cache/postgresql-17
  if [[ -n ${POSTGRES_BIN:-} ]]; then
    try_postgres "$POSTGRES_BIN" || die "POSTGRES_BIN has no PostgreSQL server of version 15 or later"
    return
  fi
  if server=$(command -v postgres) && server=$(realpath "$server") && try_postgres "${server%/*}"; then return; fi
  # Debian's and the RPM packages keep the server off PATH.
  for folder in /usr/lib/postgresql/*/bin /usr/pgsql-*/bin "$prefix/bin"; do
    if try_postgres "$folder"; then return; fi
  done
  has_conda || die "found no PostgreSQL 15 or later; install your system's postgresql package, or micromamba"
  say "Installing PostgreSQL from conda-forge into $prefix"
  conda_install "$prefix" postgresql=17
  try_postgres "$prefix/bin" || die "the PostgreSQL in $prefix does not run"
}
