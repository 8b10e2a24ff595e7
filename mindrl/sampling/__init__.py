"""On the ranks: the native sampler, vLLM and SGLang, and the stream that brings them the actor's weights."""
