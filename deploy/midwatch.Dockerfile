# Builds Midwatch for Linux, whatever your machine is. deploy/Dockerfile copies it from here.
FROM rust:1.100-bookworm AS build
COPY . /source
RUN cargo install --locked --path /source --root /usr/local

FROM scratch
COPY --from=build /usr/local/bin/midwatch /usr/local/bin/midwatch
