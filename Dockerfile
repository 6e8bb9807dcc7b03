# docker build -t foveal .
# docker run -p 127.0.0.1:8000:8000 -v foveal:/home/foveal/.cache foveal
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
RUN python -m venv /opt/foveal && /opt/foveal/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
# For PDFs that do not embed their Chinese, Japanese or Korean fonts.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-noto-cjk && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/foveal /opt/foveal
RUN useradd --create-home foveal && install -d -o foveal /home/foveal/.cache
USER foveal
ENV PATH=/opt/foveal/bin:$PATH
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["foveal", "serve", "--host", "0.0.0.0"]
