# Sourced by tests/run and .ci/run: installs the linters, Python packages and test servers on PATH.
# A failed installation is not fatal: the suites that need it report that they were skipped.

venv=$PWD/.venv
if ! cmp -s tests/requirements.txt "$venv/requirements.txt"; then
  python3 -m venv "$venv" &&
    "$venv/bin/pip" install --quiet --requirement tests/requirements.txt &&
    cp tests/requirements.txt "$venv/requirements.txt" || true
fi
export PATH=$venv/bin:$PATH:$venv/servers/bin

if [ ! -d "$venv/old-polars" ]; then
  "$venv/bin/pip" install --quiet --target "$venv/old-polars" polars==1.31.0 || true
fi
if [ -d "$venv/old-polars" ]; then
  export OLD_POLARS=$venv/old-polars
fi

packages=()
command -v minio >/dev/null || packages+=(minio-server)
command -v initdb >/dev/null || packages+=(postgresql)
command -v mysqld >/dev/null || packages+=(mysql-server)
command -v cargo-deny >/dev/null || packages+=(cargo-deny)
java -version >/dev/null 2>&1 || packages+=(openjdk=17)
if [ ${#packages[@]} -gt 0 ] && command -v micromamba >/dev/null; then
  subcommand=$([ -d "$venv/servers" ] && echo install || echo create)
  micromamba "$subcommand" --yes --quiet --prefix "$venv/servers" --channel conda-forge "${packages[@]}" || true
fi

# conda-forge has no PgBouncer. Debian's package would start a service, so it is only unpacked.
if ! command -v pgbouncer >/dev/null && command -v apt-get >/dev/null; then
  tests/install-pgbouncer "$venv/servers" || true
fi

# No test may find real credentials, or query a cloud metadata service.
export AWS_EC2_METADATA_DISABLED=true AWS_REGION=us-east-1 AWS_ENDPOINT_URL=http://127.0.0.1:9
export AWS_ACCESS_KEY_ID=testuser AWS_SECRET_ACCESS_KEY=testsecret
unset AWS_PROFILE AWS_SESSION_TOKEN AWS_ENDPOINT_URL_S3
