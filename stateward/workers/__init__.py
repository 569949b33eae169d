"""The model, its engines and the worker that serves them over gRPC."""
