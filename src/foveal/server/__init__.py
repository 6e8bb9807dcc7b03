"""An HTTP server that speaks OpenAI's API, and vLLM's additions to it."""
