#!/usr/bin/env bash
# Installs the servers, the Symfony peer, the browser and the parser that the tests start.
# For Debian 12, as root.
# The tests run their own copies on loopback, so no system service needs to be running.
set -euo pipefail

prefix=${MESSENGER_SERVERS:-/opt/messenger-servers}

packages=(
    beanstalkd chromium fonts-dejavu-core mariadb-server pgbouncer postgresql
    rabbitmq-server redis-server
    php-{cli,amqp,redis,sqlite3,pgsql,mysql,doctrine-dbal}
    php-symfony-{,amqp-,redis-,doctrine-,beanstalkd-}messenger
    php-symfony-{serializer,property-access,property-info,event-dispatcher,error-handler}
)
installed=$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>/dev/null | grep -cx installed || true)
if ((installed < ${#packages[@]})); then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
fi

from_conda_forge() {
    local folder=$prefix/$1 program=$2 package=$3
    [[ -e $folder/bin/$program ]] && return
    if ! command -v micromamba >/dev/null; then
        echo "$package comes from conda-forge. Install micromamba, and run this again." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge "$package"
}

from_conda_forge mongodb mongod mongodb
from_conda_forge rabbitmq4 rabbitmq-server 'rabbitmq-server>=4'
from_conda_forge mysql8 mysqld 'mysql-server=8'
from_conda_forge valkey valkey-server valkey-server
from_conda_forge opensearch opensearch opensearch
# It runs as another user, who could not create this.
mkdir -p "$prefix"/opensearch/libexec/opensearch/{plugins,extensions}

if [[ ! -d $prefix/asyncapi/node_modules/@asyncapi/parser ]]; then
    command -v npm >/dev/null || apt-get install -y -qq --no-install-recommends npm
    npm install --silent --prefix "$prefix/asyncapi" @asyncapi/parser@3
fi
