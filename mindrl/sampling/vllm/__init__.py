"""vLLM, and vllm-ascend through it, inside our own workers."""
