from stateward.workers.vllm_engine import plugin

plugin.activate()  # before any test module imports vLLM
