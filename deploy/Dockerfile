# From the repository's root:  docker build --file deploy/Dockerfile --tag holdover:0.1.0 .

FROM rust:1-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /image/usr/local --no-track \
    && strip /image/usr/local/bin/holdover \
    && install deploy/holdover-supervise /image/usr/local/bin/ \
    && install -D -m 644 LICENSE /image/usr/share/doc/holdover/LICENSE \
    && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ca-certificates.crt

# Not an empty base, because holdover-supervise needs a shell.
FROM debian:bookworm-slim
COPY --from=build /image/ /
RUN install -d -o 999 -g 999 /var/lib/holdover
# A number, so that Kubernetes can tell that it is not root. RabbitMQ's image has the same one.
USER 999:999
# The store makes its own folder inside the volume, and so decides who may read it.
ENV HOLDOVER_DATA_DIR=/var/lib/holdover/data
ENV HOLDOVER_HTTP_LISTEN=0.0.0.0:9673
ENV HOLDOVER_PROXY_LISTEN=0.0.0.0:5673
ENV HOLDOVER_LOG_FORMAT=json
VOLUME /var/lib/holdover
EXPOSE 5673 9673
ENTRYPOINT ["holdover"]
CMD ["run"]
