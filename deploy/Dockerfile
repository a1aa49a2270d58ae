# The image for deploy/chart. Build it in the checkout: docker build -f deploy/Dockerfile .
ARG BASE=python:3.13-slim

FROM $BASE AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
COPY pyproject.toml README.md LICENSE /source/
COPY scripts/build_native.py /source/scripts/
COPY themes /source/themes
COPY ckpttui /source/ckpttui
RUN python -m venv /opt/ckpttui \
    && CKPTTUI_REQUIRE_NATIVE=1 /opt/ckpttui/bin/pip install --no-cache-dir '/source[metrics]'

FROM $BASE
COPY --from=build /opt/ckpttui /opt/ckpttui
ENV PATH=/opt/ckpttui/bin:$PATH LANG=C.UTF-8 COLORTERM=truecolor
# Each shared pod copies the helper from here.
RUN ckpttui cdi --directory /helper >/dev/null
CMD ["ckpttui"]
