"""SGLang servers, launched by our workers or given by URL."""
