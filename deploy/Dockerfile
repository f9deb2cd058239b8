# The binary and the libraries that it links, and nothing else. From the repository's root:
#
#   docker build --file deploy/Dockerfile --tag millrace .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && deploy/image-root target/release/millrace /image

FROM scratch
COPY --from=build /image/system /
COPY --from=build --chown=10001:10001 /image/owned /
USER 10001:10001
ENV PATH=/usr/bin MILLRACE_DATA_DIR=/data
VOLUME /data
EXPOSE 7400 7500 7600 9092
ENTRYPOINT ["/usr/bin/millrace"]
CMD ["serve"]
