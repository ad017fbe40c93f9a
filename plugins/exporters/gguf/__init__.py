"""The `gguf` exporter: a file for llama.cpp and a Modelfile for Ollama, checked in `llama-server`."""
