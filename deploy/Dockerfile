# A worker's image: a base of your choice, with Midwatch and the agents' ACP programs added.
# The base needs glibc 2.36 or newer, git, a shell, and all that your checks use.
#
#   docker build -f deploy/midwatch.Dockerfile -t midwatch .
#   docker build --build-arg BASE=rust:1.100 -t midwatch-worker deploy
ARG BASE=buildpack-deps:bookworm
ARG MIDWATCH=midwatch
ARG NODE=node:26-bookworm-slim

FROM ${MIDWATCH} AS program

FROM ${NODE} AS agents
# The versions that Midwatch is tested with. Leave out those that you do not use.
ARG AGENTS="@agentclientprotocol/claude-agent-acp@0.119.2 @agentclientprotocol/codex-acp@2.18.0 @google/gemini-cli@0.72.0 opencode-ai@1.19.6"
RUN mkdir -p /opt/midwatch/bin && if [ -n "${AGENTS}" ]; then \
      npm install --global --prefix /opt/midwatch ${AGENTS} && \
      cp "$(command -v node)" /opt/midwatch/bin/; \
    fi

FROM ${BASE}
USER root
COPY --from=agents /opt/midwatch /opt/midwatch
COPY --from=program /usr/local/bin/midwatch /usr/local/bin/midwatch
# A new volume takes its owner from the folder that it is mounted on.
RUN mkdir -p /cache /home/midwatch/.codex /home/midwatch/.gemini && \
    chown -R 1000:1000 /cache /home/midwatch && \
    { grep -q '^[^:]*:[^:]*:1000:' /etc/passwd || \
      echo 'midwatch:x:1000:1000::/home/midwatch:/bin/sh' >>/etc/passwd; }
# Last, so that a base's own Node.js is the one that its project gets.
ENV HOME=/home/midwatch PATH=${PATH}:/opt/midwatch/bin
# Without this, Codex ignores OPENAI_API_KEY until somebody has logged in.
ENV DEFAULT_AUTH_REQUEST='{"methodId":"api-key"}'
USER 1000:1000
ENTRYPOINT ["/usr/local/bin/midwatch"]
