# Finds a RabbitMQ, or installs one into the user's cache folder. Nothing here needs root.
# shellcheck shell=bash
#
# find_rabbitmq sets rabbitmq_env, a line of shell that puts it on PATH, or else rabbitmq_image.
# shellcheck disable=SC2034

rabbitmq_version=${RABBITMQ_VERSION:-4.2.5}
rabbitmq_cache=${XDG_CACHE_HOME:-$HOME/.cache}
rabbitmq_env=:
rabbitmq_image=

prepend_path() { rabbitmq_env="export PATH=$(printf %q "$1"):\$PATH"; }

from_path() {
  local server
  # The Debian and RPM packages put a wrapper on PATH that insists on the system's user and folders.
  if [[ -x /usr/lib/rabbitmq/bin/rabbitmq-server ]]; then
    prepend_path /usr/lib/rabbitmq/bin
  else
    server=$(command -v rabbitmq-server) && prepend_path "${server%/*}"
  fi
}

from_conda() {
  local prefix=$rabbitmq_cache/rabbitmq-$rabbitmq_version
  if [[ ! -x $prefix/lib/rabbitmq/sbin/rabbitmq-server ]]; then
    has_conda || return
    say "Installing RabbitMQ $rabbitmq_version from conda-forge into $prefix"
    conda_install "$prefix" "rabbitmq-server=$rabbitmq_version" || return
  fi
  prepend_path "$prefix/lib/rabbitmq/sbin:$prefix/bin"
}

# Unpacked, not installed: installing would also start a service that listens on every interface.
unpack_debian() (
  local into=$1 work deb packages
  work=$(mktemp -d "$into.XXXXXX") || exit
  trap 'rm -rf "$work"' EXIT
  mkdir -p "$work/lists/partial" "$work/cache" "$work/root" && cd "$work" || exit
  local apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update || exit
  # Erlang is named in full, since a part of it that is installed already would be left out.
  mapfile -t packages < <("${apt[@]}" --simulate --no-install-recommends -o Dir::State::Status=/dev/null \
    install rabbitmq-server | awk '$1 == "Inst" && $2 ~ /^(rabbitmq|erlang|libsctp)/ { print $2 }')
  "${apt[@]}" download "${packages[@]}" || exit
  for deb in ./*.deb; do dpkg-deb --extract "$deb" root || exit; done
  # Erlang's launcher has its installed location written into it.
  sed -i "s|ROOTDIR=/usr/lib/erlang|ROOTDIR=\$ERL_ROOTDIR|" root/usr/lib/erlang/bin/erl || exit
  mv root "$into"
)

from_debian() {
  local root=$rabbitmq_cache/rabbitmq-debian sbin
  if [[ ! -d $root ]]; then
    has apt-get || return
    say "Unpacking the system's RabbitMQ package into $root"
    mkdir -p "$rabbitmq_cache" && unpack_debian "$root" >&2 || return
  fi
  sbin=$(echo "$root"/usr/lib/rabbitmq/lib/*/sbin)
  prepend_path "$sbin:$root/usr/lib/erlang/bin"
  rabbitmq_env+=$(printf ' ERL_ROOTDIR=%q RABBITMQ_PLUGINS_DIR=%q LD_LIBRARY_PATH=%q' \
    "$root/usr/lib/erlang" "${sbin%/*}/plugins" "$(echo "$root"/usr/lib/*-linux-*)")
}

from_docker() {
  local image=rabbitmq:$rabbitmq_version
  has docker && docker info >/dev/null 2>&1 || return
  docker image inspect "$image" >/dev/null 2>&1 || docker pull "$image" >&2 || return
  rabbitmq_image=$image
}

find_rabbitmq() {
  local sources=(path conda debian docker) source
  # Only these two can supply a chosen version.
  [[ -z ${RABBITMQ_VERSION:-} ]] || sources=(conda docker)
  [[ -z ${BROKER_SOURCE:-} ]] || sources=("$BROKER_SOURCE")
  for source in "${sources[@]}"; do
    has "from_$source" || die "BROKER_SOURCE must be path, conda, debian or docker, not $source"
    if "from_$source"; then return; fi
  done
  die "found no RabbitMQ${RABBITMQ_VERSION:+ $RABBITMQ_VERSION} (tried: ${sources[*]}); install micromamba or Docker"
}
