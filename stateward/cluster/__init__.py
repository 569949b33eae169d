"""The command line, the HTTP API and the Ray Serve deployments."""
