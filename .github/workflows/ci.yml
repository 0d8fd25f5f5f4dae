name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # .ci/run installs Debian's packages, and some tests make namespaces of their own.
    container:
      image: rust:1-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    defaults:
      run:
        working-directory: deploy/compose
    steps:
      - uses: actions/checkout@v4
      - name: Build the image, and start it beside RabbitMQ, Prometheus and Grafana
        run: docker compose up --build --detach
      - name: Check that they serve
        run: |
          for url in localhost:9673/readyz localhost:9090/-/ready localhost:3000/api/dashboards/uid/holdover; do
            curl --fail --no-progress-meter --retry 30 --retry-delay 2 --retry-all-errors --output /dev/null "$url"
          done
      - if: failure()
        run: docker compose logs
