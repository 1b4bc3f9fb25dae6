# TAILRACE_HOME=/path/to/tabbyAPI docker compose up --build
# That folder needs all four of the mounts below.
services:
  tailrace:
    build: .
    image: tailrace
    ports:
      - "5000:5000"
    volumes:
      - ${TAILRACE_HOME:-.}/config.yml:/app/config.yml:ro
      - ${TAILRACE_HOME:-.}/api_tokens.yml:/app/api_tokens.yml:ro
      - ${TAILRACE_HOME:-.}/sampler_overrides:/app/sampler_overrides:ro
      - ${TAILRACE_HOME:-.}/models:/models
      - cache:/cache
    healthcheck:
      test: ["CMD", "curl", "--fail", "--silent", "http://127.0.0.1:5000/health"]
      interval: 30s
      timeout: 10s
      start_period: 10m # The first start quantises the model.
    stop_grace_period: 30s # The drain, and time for the last bytes.
    restart: unless-stopped

volumes:
  cache:
