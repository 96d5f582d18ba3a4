FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --system --create-home --home-dir /var/lib/tunnel tunnel
COPY --from=build /src/target/release/tunnel /usr/local/bin/
USER tunnel
EXPOSE 7470
ENTRYPOINT ["tunnel"]
CMD ["serve", "--config", "/etc/tunnel/tunnel.toml"]
