# From the repository's root: docker build --file light/Dockerfile --tag batchicl-light .
FROM python:3.11-slim
COPY batchicl /source/batchicl
COPY light /source/light
RUN pip install --no-cache-dir '/source/light[serve]' && rm -r /source && useradd --create-home student
USER student
ENTRYPOINT ["batchicl"]
