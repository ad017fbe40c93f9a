"""The built-in exporters: `gguf` and `onnx` convert a model, and `copy`, `hub` and `webhook` publish it."""
